"""One runner on the bus: `python -m gpu_runner.service.serve NAME`."""

import argparse
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agent_runtime.bus import keys
from agent_runtime.bus.blobs import Blobs
from agent_runtime.bus.connection import BusError, Connection, retry
from agent_runtime.bus.inbox import LEASE_MS
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.messages import Offer
from agent_runtime.core.tool import RUNNER_JOBS, runner_tools
from agent_runtime.errors import FusewrightError, InputError, LeaseLost, UndecidedError
from agent_runtime.process import on_stop, redis_url, serve
from agent_runtime.service.job import Job
from agent_runtime.service.worker import Worker
from gpu_runner.sandbox.processes import Sandbox
from gpu_runner.sandbox.workspace import empty_workspace, is_spent
from gpu_runner.settings import Settings, host_name
from gpu_runner.toolchains import DSLS

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

STALL_S = 300
log = logging.getLogger(__name__)


class Service:
    def __init__(self, connection: Connection, name: str, runner: "Runner") -> None:
        self.connection, self.name, self.runner, self.host = connection, name, runner, host_name()
        self.offers = tuple(self._offers())
        runner.warm_up()
        if not self.offers:
            raise UndecidedError("this runner can serve no DSL; its log says why, and so does `fusewright doctor`")
        self._device: str | None = None
        self._blobs = Blobs(Producer(connection))
        served = ", ".join(f"{offer.dsl} on {offer.machine.name} ({offer.machine.target})" for offer in self.offers)
        self._description = f"{name} serves {served}"
        own = [] if name.startswith(keys.REMOTE) else [name, keys.RUNNER]
        self.worker = Worker(
            connection,
            name,
            keys.RUNNER,
            [*own, *(offer.address for offer in self.offers)],
            self._handle,
            f"I am {name}, a runner. I build, check and time kernels for the agents: {served}. I accept only `chat`.",
            offers=self.offers,
            stall_s=STALL_S,
            on_beat=self._upkeep,
        )

    def __str__(self) -> str:
        return self._description

    def leave(self) -> None:
        with contextlib.suppress(BusError):
            Presence(self.connection).leave(self.name)

    def _offers(self) -> Iterator[Offer]:
        machines = {}
        for dsl in self.runner.dsls:
            try:
                machines[dsl] = self.runner.machine(dsl, or_emulated=True)
            except FusewrightError as error:
                log.info("not offering %s: %s", dsl, error)
        emulated = {dsl: DSLS[dsl].targets for dsl in machines if DSLS[dsl].targets}
        for dsl, machine in machines.items():
            if not machine.emulates:
                absent = emulated if machine.device == "cpu" else {}
                yield Offer(dsl=dsl, machine=machine, emulates=tuple(absent), targets=absent)

    def _upkeep(self) -> None:
        if not self.runner.sandbox.alive:
            raise UndecidedError("the runner's worker process ended")
        if device := self._device:
            self._hold(device, LEASE_MS)

    def _hold(self, device: str, lease_ms: int) -> bool:
        return bool(self.connection.script("hold", device, self.worker.identity, lease_ms))

    def _handle(self, job: Job) -> Envelope:
        """Runs a job under the device's lease. That covers its builds too, which would disturb another's timing."""
        offer = next((offer for offer in self.offers if offer.address == keys.address_of(job.letter.box)), None)
        if offer is None or job.message.payload_type not in RUNNER_JOBS:
            raise InputError(f"a runner does not accept `{job.message.payload_type}` here")
        device = keys.device(f"{self.host}:{offer.machine.device}{offer.machine.unit}")
        while not retry(lambda: self._hold(device, LEASE_MS), job.waiting):
            job.waiting()
            time.sleep(0.1)
        self._device, self.runner.sandbox.heartbeat, started = device, job.heartbeat, time.monotonic()
        try:
            reply = self._do(job)
        except FusewrightError as error:
            reply = job.message.reply("error", Failure.of(error))
        finally:
            self._device = None
            retry(lambda: self._hold(device, 0))
        if not self.runner.sandbox.alive:  # Whatever it concluded is about this runner, not about the kernel.
            raise LeaseLost
        if is_spent(self.runner.sandbox.settings):
            log.info("the workspace is nearly full, so this runner makes way for a fresh one")
            self.worker.drain()
        return reply.lasting(time.monotonic() - started)

    def _do(self, job: Job) -> Envelope:
        tool = RUNNER_JOBS[job.message.payload_type]
        payload = retry(lambda: self._blobs.fetch(job.message.payload), job.waiting)
        arguments = job.message.model_copy(update={"payload": payload}).read(tool.takes)
        result = runner_tools(self.runner)[tool.name](arguments)
        retry(lambda: Presence(self.connection).attest(arguments, result, job.producer.retention_s()), job.waiting)
        reply = job.message.reply("result", result)
        if payload == job.message.payload:  # Its sender is of a release that sends, and reads, everything in place.
            return reply
        return reply.model_copy(update={"payload": retry(lambda: self._blobs.stow(reply.payload), job.waiting)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    name, connection = parser.parse_args().name, Connection(redis_url())
    settings = Settings.from_environment()
    empty_workspace(settings)
    sandbox = Sandbox(settings)  # First, so that both processes import torch at once.
    from gpu_runner.service.runner import Runner

    with Runner(sandbox=sandbox) as runner:
        worker = Service(connection, name, runner).worker
        logging.root.addHandler(worker.recent_log)
        log.info("%s", worker.introduction)
        on_stop(worker.drain)
        worker.run()
    empty_workspace(settings)  # The heartbeat's file would pass the next container's startup probe.


if __name__ == "__main__":
    serve(main)
