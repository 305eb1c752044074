"""Finding other jobs' interference in the system's counters, and what is done with the rounds that it disturbed."""

import contextlib
import os
import subprocess
import sys
import time
import types

import pytest

from gpu_runner.measure import contention, rounds
from gpu_runner.measure.contention import OTHER_JOBS, QUOTA, STEAL, Monitor
from gpu_runner.measure.rounds import Rounds

PID = 7


@pytest.fixture
def one_second(tmp_path, monkeypatch):
    """Gives the disturbance of a second on two cores, in which the counters grow by the given seconds."""
    now = {"at": 0.0, "ran": 0.0}
    clock = types.SimpleNamespace(
        monotonic=lambda: now["at"], thread_time=lambda: 0, clock_gettime=lambda _: now["ran"]
    )
    monkeypatch.setattr(contention, "time", clock)
    monkeypatch.setattr(contention, "PROC", tmp_path / "proc")
    monkeypatch.setattr(contention, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)

    def write(idle=0, waited=0, stolen=0, throttled=0, switches=0, has_schedstat=True, cgroup_v1=False):
        each = f"0 0 0 {round(50 * idle)} 0 0 0 {round(50 * stolen)} 0 0"
        files = {
            "proc/stat": f"cpu  0 0 0 999 0 0 0 0 0 0\ncpu0 {each}\ncpu1 {each}\ncpu2 0 0 0 0 0 0 0 0 0 0\nintr 1\n",
            "proc/self/cgroup": "3:cpu,cpuacct:/pod/box\n" if cgroup_v1 else "0::/pod/box\n",
            "cgroup/pod/cpu.stat": f"usage_usec 5\nthrottled_usec {int(1e6 * throttled)}\n",
            "cgroup/cpu,cpuacct/cpu.stat": f"nr_throttled 1\nthrottled_time {int(1e9 * throttled)}\n",
            f"proc/{PID}/task/8/schedstat": f"1 {int(1e9 * waited)} 1\n" if has_schedstat else "0 0 0\n",
            f"proc/{PID}/task/8/status": f"voluntary_ctxt_switches:\t9\nnonvoluntary_ctxt_switches:\t{switches}\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    def disturbance(ran, **grown):
        write(**{name: value for name, value in grown.items() if isinstance(value, bool)})
        with Monitor([PID]).watching(PID) as stretch:
            now.update(at=1.0, ran=ran)
            write(**grown)
        return stretch.disturbance

    return disturbance


CASES = {
    "an idle machine": ({"ran": 2}, None),
    "jobs on both cores": ({"ran": 1, "waited": 1}, OTHER_JOBS),
    "a job on the core that is not needed": ({"ran": 1, "waited": 0.01}, None),
    "more threads than cores": ({"ran": 2, "waited": 6}, None),
    "two threads woken on one core": ({"ran": 1, "waited": 1, "idle": 1}, None),
    "steal": ({"ran": 1.2, "stolen": 0.8}, STEAL),
    "a little steal": ({"ran": 1.9, "stolen": 0.1}, None),
    "a parent cgroup's quota": ({"ran": 1, "idle": 1, "throttled": 0.5}, QUOTA),
    "a quota under cgroups v1": ({"ran": 1, "idle": 1, "throttled": 0.5, "cgroup_v1": True}, QUOTA),
    "only switches are counted": ({"ran": 1, "switches": 300, "has_schedstat": False}, OTHER_JOBS),
}


@pytest.mark.parametrize(("grown", "cause"), CASES.values(), ids=CASES)
def test_only_time_that_others_took_is_a_disturbance(one_second, grown, cause):
    assert one_second(**grown) == cause


def test_a_system_without_the_counters_finds_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(contention, "PROC", tmp_path)
    with Monitor([os.getpid()]).watching(os.getpid()) as stretch:
        time.sleep(0.05)
    assert stretch.disturbance is None


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this system does not count waits")
def test_a_real_job_on_the_same_core_is_found():
    """More load can only add to the wait."""
    script = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); print(flush=True)\nwhile True: pass"
    )
    with contextlib.ExitStack() as running:
        jobs = []
        for _ in range(2):
            jobs.append(running.enter_context(subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)))
            running.callback(jobs[-1].kill)
            jobs[-1].stdout.readline()
        with Monitor([jobs[0].pid]).watching(jobs[0].pid) as stretch:
            time.sleep(0.5)
    assert stretch.disturbance


def taken(monkeypatch, is_disturbed, round_s):
    clock = types.SimpleNamespace(monotonic=lambda: round_s * (number + 1))
    monkeypatch.setattr(rounds, "time", clock)
    number = -1
    made = Rounds(12)
    while made.needs_more:
        number += 1
        made.add(number, [None, OTHER_JOBS if is_disturbed(number) else None])
    return made


def test_disturbed_rounds_are_dropped_and_repeated(monkeypatch):
    made = taken(monkeypatch, lambda number: number < 10, round_s=0.05)
    assert (made.counted, made.disturbed, made.contention) == (list(range(10, 22)), 10, None)


@pytest.mark.parametrize(("round_s", "most"), [(0.05, 53), (10, 6)])
def test_a_machine_that_stays_busy_is_given_up_on_soon(monkeypatch, round_s, most):
    made = taken(monkeypatch, lambda _: True, round_s)
    assert len(made.every) <= most and made.contention.startswith(OTHER_JOBS)


def test_rare_gaps_in_a_busy_machine_give_no_figure(monkeypatch):
    assert taken(monkeypatch, lambda number: number % 10, round_s=0.001).contention


def test_slow_rounds_get_a_few_repeats_when_that_is_enough(monkeypatch):
    assert taken(monkeypatch, lambda number: number % 2, round_s=10).counted == list(range(0, 16, 2))
