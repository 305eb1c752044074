"""How the queue's throughput grows with the runners. They are SIMULATED: each job is a sleep, and no kernel runs."""

import contextlib
import json
import multiprocessing
import threading
import time
from collections import Counter
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier

import psutil

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.process import trusting
from benchmarks.simulated import ADDRESS, runner_job, simulated, verification
from benchmarks.stack import Running, running_stack
from orchestrator.fleet.local_stack import free_port

JOBS, WINDOW_S, PER_PROCESS = 1000, 20, 16
HEADINGS = ("simulated runners", "job", "verifier", "jobs/s", "of linear", "limited by")


@dataclass(frozen=True)
class Case:
    runners: int
    job_s: float = 1
    through_verifier: bool = False
    """Whether the jobs pass through one verifier with default settings, or are put straight on the runners' queue."""


CASES = (Case(1), Case(64), Case(64, through_verifier=True))


def _serve(url: str, numbers: range, job_s: float, start: Barrier) -> None:
    workers = [simulated(Connection(url), f"{keys.REMOTE}simulated-{n}", job_s).worker for n in numbers]
    start.wait()
    for worker in workers:
        threading.Thread(target=worker.run).start()


def _cpu_s(parts: list[tuple[str, psutil.Process]]) -> Counter[str]:
    used = Counter[str]()
    for name, process in parts:
        used[name] += round(1000 * sum(process.cpu_times()[:2]))
    return used


def measure(stack: Running, case: Case) -> tuple[float, dict[str, float]]:
    """Jobs a second, and the cores that each part used."""
    producer = Producer(stack.connect("orchestrator" if case.through_verifier else "agent"))
    for number in range(JOBS):
        producer.send(
            Submission(verification(f"m{number}", "a"), "verifier")
            if case.through_verifier
            else runner_job(producer, str(number), "a")
        )
    url = trusting((stack.data / "secrets/remote.url").read_text(), stack.data / "secrets/tls.crt")
    shares = [range(first, min(first + PER_PROCESS, case.runners)) for first in range(0, case.runners, PER_PROCESS)]
    fresh, queue = multiprocessing.get_context("spawn"), "verifier" if case.through_verifier else ADDRESS
    start = fresh.Barrier(len(shares) + 1)
    with contextlib.ExitStack() as running:
        names = {"redis": "Redis", "a-verifier-1": "verifier"}
        parts = [(label, process) for name, label in names.items() if (process := stack.process(name))]
        for numbers in shares:
            (host := fresh.Process(target=_serve, args=(url, numbers, case.job_s, start))).start()
            running.callback(host.kill)
            parts.append(("simulated runners", psutil.Process(host.pid)))
        start.wait(120)
        began = last = time.monotonic()
        before, left = _cpu_s(parts), JOBS
        while left and time.monotonic() < began + WINDOW_S:
            time.sleep(0.02)
            if (now := producer.backlog(queue)) < left:
                left, last = now, time.monotonic()
        cores = {name: ms / 1000 / (time.monotonic() - began) for name, ms in (_cpu_s(parts) - before).items()}
    return (JOBS - left) / (last - began), cores


def limit(case: Case, rate: float, cores: dict[str, float]) -> str:
    busy = rate * case.job_s
    if busy > 0.8 * case.runners:
        return "the runners"
    return "cores: " + ", ".join(f"{name} {used:.2f}" for name, used in sorted(cores.items(), key=lambda c: -c[1]))


def main() -> None:
    print(f"{__doc__}\n\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    alone = 0.0
    for case in CASES:
        verifiers = {"type": "verifier", "replicas": int(case.through_verifier)}
        fleet = json.dumps({"teams": {"a": {"deployments": [verifiers]}}})
        with running_stack(fleet, flags=[f"--runners=127.0.0.1:{free_port()}"]) as stack:
            rate, cores = measure(stack, case)
        alone = alone or rate * case.job_s
        share = rate * case.job_s / (alone * case.runners)
        verifier = "default" if case.through_verifier else "bypassed"
        cells = (case.runners, f"{case.job_s:g} s", verifier, f"{rate:.2f}", f"{share:.0%}")
        print(f"| {' | '.join(map(str, cells))} | {limit(case, rate, cores)} |", flush=True)


if __name__ == "__main__":
    main()
