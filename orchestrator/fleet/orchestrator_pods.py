"""Records the orchestrator's exits on Kubernetes, where the kubelet restarts it."""

import contextlib
import math
import time
from typing import Any

import httpx2
from lightkube import ApiError
from lightkube.resources.core_v1 import Pod

from agent_runtime.bus import keys
from agent_runtime.bus.journal import Journal
from orchestrator.fleet.backends.exits import OUT_OF_MEMORY, exit_cause
from orchestrator.fleet.backends.kubernetes import STACK, KubernetesBackend

POLL_S = 3


class OrchestratorPods:
    def __init__(self, backend: KubernetesBackend, journal: Journal) -> None:
        self.backend, self.journal = backend, journal
        self._restarts: dict[str, int] = {}
        self._polled = -math.inf

    def note_exits(self) -> None:
        if time.monotonic() < self._polled + POLL_S:
            return
        self._polled = time.monotonic()
        labels: Any = {STACK: self.backend.stack, "app.kubernetes.io/component": keys.ORCHESTRATOR}
        with contextlib.suppress(ApiError, httpx2.HTTPError, OSError):  # The pass that follows reports these.
            pods: list[Any] = [pod.to_dict() for pod in self.backend.client.list(Pod, labels=labels)]
            restarts = {}
            for pod in pods:
                for container in pod.get("status", {}).get("containerStatuses", ())[:1]:
                    count = restarts[uid := pod["metadata"]["uid"]] = container.get("restartCount", 0)
                    if count > self._restarts.get(uid, count):
                        self.journal.note_exit(keys.ORCHESTRATOR, _cause(container))
            self._restarts = restarts


def _cause(container: dict[str, Any]) -> str:
    ended = container.get("lastState", {}).get("terminated", {})
    if ended.get("reason") == "OOMKilled":
        return OUT_OF_MEMORY
    return exit_cause(ended.get("exitCode"), ended.get("message", ""))
