"""The reconciler's process: `python -m orchestrator.fleet.serve docker|process|kubernetes`."""

import argparse
import logging
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

from agent_runtime.bus import keys
from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.messages import Heartbeat
from agent_runtime.errors import InputError
from agent_runtime.process import on_stop, redis_url, serve, show_life
from orchestrator.fleet.agents import AgentsFolder
from orchestrator.fleet.backends.base import Backend, BackendError, remove_all
from orchestrator.fleet.backends.exits import STACK_STOPPED
from orchestrator.fleet.backends.gpus import GpuAssignments
from orchestrator.fleet.leadership import DeposedError, Leadership
from orchestrator.fleet.reconciler import GONE, Reconciler
from orchestrator.fleet.spec import DEFAULT_FLEET, Fleet, read_fleet
from orchestrator.fleet.store import FleetStore
from orchestrator.settings import replica_urls

PASS_S = 0.5
log = logging.getLogger(__name__)


class FleetFile:
    """Applies the file whenever it changes. A broken edit is reported, and the last good one stays in force."""

    def __init__(self, store: FleetStore, path: Path | None) -> None:
        self.store, self.path = store, path
        self._seen: Fleet | str | None = None

    def follow(self, own: Collection[str] = ()) -> None:
        try:
            fleet = (read_fleet(self.path, own) if self.path else DEFAULT_FLEET).with_agents(own)
            if fleet != self._seen:
                self.store.apply(fleet)
                self.store.set_fault("")
                self._seen = fleet
        except (InputError, ValueError) as error:
            if str(error) != self._seen:
                log.error("%s", error)
                self.store.set_fault(str(error))
                self._seen = str(error)

    def forget(self) -> None:
        self._seen = None


def _backend(args: argparse.Namespace, store: FleetStore) -> tuple[Backend, Callable[[], None]]:
    """Returns the backend, and what must be done before each pass."""
    gpus = GpuAssignments(lambda: [name for name, want in store.wanted().items() if not want.stopped])
    if args.backend == "process":
        from orchestrator.fleet.backends.process import ProcessBackend

        return ProcessBackend(args.data, replica_urls(), gpus), lambda: None
    if args.backend == "kubernetes":
        from orchestrator.fleet.backends.kubernetes import KubernetesBackend
        from orchestrator.fleet.orchestrator_pods import OrchestratorPods

        cluster = KubernetesBackend(args.stack, args.templates, args.owner)
        return cluster, OrchestratorPods(cluster, store.journal).note_exits
    from orchestrator.fleet.backends.docker import DockerBackend
    from orchestrator.fleet.compose import ComposeStack

    engine = DockerBackend(replica_urls(), gpus)
    stack = ComposeStack(engine, store)
    stack.check(args.fleet, args.agents)
    return engine, stack.follow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=("docker", "process", "kubernetes"))
    parser.add_argument("--fleet", type=Path)
    parser.add_argument("--agents", type=Path, default=Path("agents"))
    parser.add_argument("--data", type=Path, help="where the process backend keeps its records and logs")
    parser.add_argument("--stack", default="fusewright", help="on Kubernetes, the Helm release")
    parser.add_argument("--templates", type=Path, default=Path("/templates"), help="the chart's pod templates")
    parser.add_argument("--owner", help="the Deployment that the replicas are deleted with")
    args = parser.parse_args()
    stopping = threading.Event()
    on_stop(stopping.set)
    store = FleetStore(Producer(Connection(redis_url())))
    leadership, file = Leadership(store.producer.connection), FleetFile(store, args.fleet)
    backend, before_pass = _backend(args, store)
    reconciler = Reconciler(store, backend, may_act=leadership.hold_if_due)
    agents = AgentsFolder(store.roster, args.agents.absolute())
    failure = ""
    while not stopping.is_set():
        show_life()
        try:
            leadership.hold()
            file.follow(agents.follow())
            before_pass()
            reconciler.reconcile()
            store.presence.beat(keys.RECONCILER, Heartbeat(at=time.time(), activity="waiting", idle_s=0, handled=0))
            failure = ""
        except (BusError, BackendError, DeposedError) as error:
            if not isinstance(error, DeposedError) and str(error) != failure:
                log.warning("a pass failed: %s", failure := str(error))
            reconciler.silent_since.clear()
            file.forget()
            agents.forget()
        stopping.wait(PASS_S)
    if leadership.is_held is not False and not backend.supervises:
        _hand_over_or_tear_down(store, backend)
    leadership.resign()


def _hand_over_or_tear_down(store: FleetStore, backend: Backend) -> None:
    """The orchestrator stops first when the whole stack does. While it lives, the replicas wait to be adopted."""
    try:
        if store.presence.heartbeats([keys.ORCHESTRATOR]):
            return
        for name, notes in store.notes().items():
            store.note(name, notes.model_copy(update=GONE))
            store.presence.leave(name)
            if notes.present:
                store.journal.note_exit(name, STACK_STOPPED)
        store.presence.leave(keys.RECONCILER)
    except BusError as error:
        log.warning("could not record the stop: %s", error)
    remove_all(backend)


if __name__ == "__main__":
    serve(main)
