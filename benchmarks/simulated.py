"""A runner that only sleeps, behind the real service. It measures and tests the queue, and says so in each verdict."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

from agent_runtime.bus import keys
from agent_runtime.bus.blobs import Blobs
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.messages import Offer
from agent_runtime.contracts.problem import Machine, Prepared, Problem, sha256
from agent_runtime.contracts.verdict import Verdict
from gpu_runner.service.serve import Service
from gpu_runner.settings import Settings

MACHINE = Machine(device="cpu", name="simulated", target="avx2", threads=1, toolchain={})
PREPARED = Prepared(problem=Problem(source="# A problem of a usual length.\n" * 30, dsl="cpp"), machine=MACHINE)
ADDRESS = Offer(dsl="cpp", machine=MACHINE).address


class SimulatedRunner:
    dsls = ("cpp",)

    def __init__(self, machine: Machine, work: Callable[[VerifyJob], None]) -> None:
        self.own, self.work = machine, work
        self.sandbox = SimpleNamespace(alive=True, heartbeat=lambda: None, settings=Settings("c++", 0, ""))
        self.inspect = self.schedules = self.tune = self.assemble = self.try_out = self.draft = self.prepare

    def warm_up(self) -> None:
        pass

    def machine(self, dsl: str, or_emulated: bool = False) -> Machine:
        return self.own

    def prepare(self, problem: Problem) -> Prepared:
        return Prepared(problem=problem.model_copy(update={"dsl": "cpp"}), machine=self.own)

    def verify(self, job: VerifyJob) -> Verdict:
        self.work(job)
        return Verdict(
            accepted=False,
            undecided="this runner is simulated",
            evidence="unchecked",
            isolation="none",
            gates=(),
            seed=0,
            machine=self.own,
            problem_sha256=sha256(job.prepared.problem.source),
            kernel_sha256=sha256(job.source),
        )


def simulated(
    connection: Connection, name: str, work: float | Callable[[VerifyJob], None], machine: Machine = MACHINE
) -> Service:
    """On a machine of its own. `work` is what each verification does, or how many seconds it takes."""
    runner = SimulatedRunner(machine, work if callable(work) else lambda _: time.sleep(work))
    service = Service(connection, name, cast(Any, runner))
    service.host = name
    return service


def verification(message_id: str, team: str | None = None) -> Envelope:
    """For the verifier, with a 20 kB kernel of its own."""
    payload = {"problem": PREPARED.model_dump(mode="json"), "source": f"# {message_id}\n".ljust(20_000, "#")}
    names: dict[str, Any] = {"id": message_id, "trace_id": message_id, "sender": "me", "team": team}
    return Envelope(**names, recipient="verifier", payload_type="verify", payload=payload)


def runner_job(producer: Producer, name: str, team: str | None = None, kind: str = MACHINE.kind) -> Submission:
    """What the verifier makes of one."""
    asked = verification(f"job-{name}", team)
    job = VerifyJob(prepared=PREPARED, source=asked.payload["source"]).model_dump(mode="json")
    message = asked.model_copy(update={"recipient": keys.RUNNER, "payload": Blobs(producer).stow(job)})
    return Submission(message, ADDRESS, internal=True, kind=kind)
