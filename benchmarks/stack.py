"""A throwaway `fusewright up` for the bus's benchmarks."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from agent_runtime.bus.connection import Connection, retry
from agent_runtime.bus.producer import Producer
from orchestrator.fleet.backends.process import ProcessBackend
from orchestrator.fleet.status import Status, fleet_status
from orchestrator.fleet.store import FleetStore
from orchestrator.settings import ReplicaUrls


@dataclass(frozen=True)
class Running:
    data: Path
    supervisor: psutil.Process

    def connect(self, role: str) -> Connection:
        return Connection((self.data / "secrets" / f"{role}.url").read_text())

    def process(self, name: str) -> psutil.Process | None:
        """A replica, `orchestrator` or `redis`."""
        if found := ProcessBackend(self.data, ReplicaUrls("", "")).list().get(name):
            return psutil.Process(int(found.handle.split()[0])) if found.running else None
        marker = {"orchestrator": "orchestrator.serve", "redis": "-server "}.get(name, name)
        for child in self.supervisor.children():
            with contextlib.suppress(psutil.Error):
                if marker in " ".join(child.cmdline()):
                    return child
        return None


def _is_up(status: Status) -> bool:
    """A benchmark's fleet lacks some pools on purpose, so it is never healthy."""
    return bool(status.leader) and all(deployment.ready >= deployment.desired for deployment in status.deployments)


@contextlib.contextmanager
def running_stack(fleet: str, fsync: str | None = None, flags: Sequence[str] = ()) -> Iterator[Running]:
    # Beside the checkout, since /tmp can be memory, where a sync costs nothing.
    with tempfile.TemporaryDirectory(prefix=".stack-", dir=".") as folder:
        data = Path(folder).absolute()
        (data / "fleet.yaml").write_text(fleet)
        command = [sys.executable, "-m", "fusewright", "up", "--port=0", f"--data={data}", f"--fleet={data}/fleet.yaml"]
        command += flags
        environment = os.environ | {"FUSEWRIGHT_HOME": str(data), "FUSEWRIGHT_FSYNC": fsync or ""}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            try:
                assert process.stdout and process.stdout.readline(), "the stack did not start; try `fusewright up`"
                stack = Running(data, psutil.Process(process.pid))
                store = FleetStore(Producer(stack.connect("reconciler")))
                while not _is_up(retry(lambda: fleet_status(store))):
                    time.sleep(0.2)
                yield stack
            finally:
                process.send_signal(signal.SIGINT)
                process.communicate()
