"""What the workbench keeps of a problem between jobs, so that a check repeats neither the reference nor a build.

It keeps data and no process. Any runner can therefore take the next job, and is only slower if it has to start cold.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from agent_runtime.contracts.problem import Prepared, sha256
from gpu_runner.problem.loading import tensors_in
from gpu_runner.sandbox.processes import Sandbox
from gpu_runner.sandbox.workspace import bytes_in, remove

Item = TypeVar("Item", bound=tuple[Any, ...])
MOST_PROBLEMS = 8
MOST_BYTES = 2_000_000_000
"""The expected results of all the problems together may take this much, or an eighth of the runner's memory."""
MOST_BUILD_BYTES = 150_000_000
"""The builds of the problem in hand may take this much, and so may the others' together. A runner in a container has
2 GB of scratch space, which the gates need too."""


@dataclass
class Warm:
    builds: "tempfile.TemporaryDirectory[str]"
    """The build cache of this problem's drafts. The gates never read it."""
    room_bytes: int
    seed: int = field(default_factory=lambda: secrets.randbits(31))
    """The gates draw their own, so a kernel that is fitted to these inputs gains nothing."""
    size_bytes: int = 0
    build_bytes: float = 0
    _kept: dict[str, list[Any]] = field(default_factory=dict)

    def kept(self, name: str, make: Callable[[], Iterable[Item]]) -> Iterable[Item]:
        """Returns what `make` yielded before. Items that turn out too large to keep are made one at a time."""
        if name in self._kept:
            return self._kept[name]
        items, size_bytes, rest = [], 0, iter(make())
        for item in rest:
            items.append(item)
            tensors = tensors_in(list(item))
            size_bytes += sum(tensor.nbytes for tensor in tensors)
            if self.size_bytes + size_bytes > self.room_bytes or not all(tensor.is_cpu for tensor in tensors):
                return _emptying(items, rest)
        self._kept[name], self.size_bytes = items, self.size_bytes + size_bytes
        return items

    def forget_results(self) -> None:
        self._kept, self.size_bytes = {}, 0

    def trim_builds(self) -> None:
        """Empties the build cache if a job has made it too large. A draft can write what it likes there."""
        self.build_bytes = bytes_in(Path(self.builds.name))
        if self.build_bytes > MOST_BUILD_BYTES:
            self.forget_builds()

    def forget_builds(self) -> None:
        remove(folder := Path(self.builds.name))
        folder.mkdir(mode=0o700, exist_ok=True)
        self.build_bytes = 0


def _emptying(first: list[Item], rest: Iterable[Item]) -> Iterable[Item]:
    while first:
        yield first.pop(0)
    yield from rest


class WarmProblems:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._room_bytes = sandbox, min(MOST_BYTES, sandbox.settings.memory_bytes // 8)
        self._problems: dict[str, Warm] = {}
        """The one that was used last comes last."""

    def of(self, prepared: Prepared) -> Warm:
        key = sha256(prepared.model_dump_json())
        warm = self._problems.pop(key, None) or Warm(self._sandbox.folder(), self._room_bytes // 2)
        if len(self._problems) == MOST_PROBLEMS:
            self._problems.pop(next(iter(self._problems))).builds.cleanup()
        for other in self._problems.values():
            if sum(each.size_bytes for each in self._problems.values()) > self._room_bytes // 2:
                other.forget_results()
            if sum(each.build_bytes for each in self._problems.values()) > MOST_BUILD_BYTES:
                other.forget_builds()
        self._problems[key] = warm
        return warm

    def close(self) -> None:
        while self._problems:
            self._problems.popitem()[1].builds.cleanup()
