"""What is remembered between runs, by graph and target: the best kernel, and lessons from failures.

A kernel is kept as its schedule or as the LLM's own code, because the rest of kernel.py quotes the problem file,
which may differ between two problems with one graph.
"""

import ast
import contextlib
import json
import re
from pathlib import Path
from typing import Any, Protocol

from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.problem import Inspection, sha256
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.core.agent import Handler
from agent_runtime.files import write_whole
from agent_runtime.version import VERSION

MEMORY = "memory"
KEPT_S = 180 * 86_400


class Key(Contract):
    digest: str


class Remembered(Contract):
    version: int = 1
    schedule: Schedule | None = None
    schedule_run: str = ""
    schedule_release: str = ""
    """The release whose generator chose the schedule."""
    code: str = ""
    code_run: str = ""
    code_ms: float | None = None
    code_has_won: bool = True
    """False while no timing has decided between the code and the generator's kernel."""
    searched: SearchBudget | None = None
    """The budget of a search that ran its course."""
    searched_by: str = ""
    lessons: tuple[str, ...] = ()

    def settles(self, budget: SearchBudget, team: str) -> bool:
        """Whether a search with this budget would only repeat the earlier one."""
        was = self.searched
        if not was or team != self.searched_by or (was.usd and (budget.usd is None or budget.usd > was.usd)):
            return False
        return budget.attempts <= was.attempts and budget.tokens <= was.tokens and budget.seconds <= was.seconds


class Memory(Protocol):
    def read(self, key: Key) -> str | None: ...
    def write(self, key: Key, text: str) -> None: ...


def recall(memory: Memory, key: Key) -> Remembered:
    """Reads what is remembered. That is only a head start, so a damaged entry counts as absent."""
    try:
        known = Remembered.model_validate_json(memory.read(key) or "{}")
    except ValueError:
        return Remembered()
    # Another generator's best schedule need not be this one's, so the schedules are timed afresh.
    return known if known.schedule_release == VERSION else known.model_copy(update={"schedule": None})


RECALL = Handler("recall", Key, Remembered, lambda *_: Remembered())
"""The driver answers this step itself, so that the record holds what was known at the time."""


def key_of(inspection: Inspection) -> Key:
    """Returns the problem's key in memory. Comments, blank lines and the file's name make no difference to it."""
    prepared = inspection.prepared
    # These repeat the forward half, and an earlier release's keys lack them.
    repeated: Any = {"training": {"exported_nodes", "exported_outputs"}}
    text = inspection.graph.model_dump_json(
        exclude_defaults=True, exclude=repeated | {"variants": {"__all__": repeated}}
    )
    graph = re.sub(r'"line":\d+', "", text)
    unexported = (
        ast.dump(ast.parse(prepared.problem.source)) if not inspection.graph.nodes and inspection.obstacle else ""
    )
    parts: list[Any] = [
        graph,
        unexported,
        prepared.dsl,
        prepared.machine.aim.target + (" emulated" if prepared.machine.emulates else ""),
        prepared.serves,
        prepared.problem.tf32,
        bool(prepared.problem.live),
    ]
    # Release 0.1.0 let every kernel hold copies of weights, so what it stored is found only under that promise.
    if not prepared.problem.freeze:
        parts.append("follows its weights")
    if prepared.problem.backward:
        parts.append("gives gradients")
    if prepared.problem.files:
        parts.append({path: _without_comments(source) for path, source in prepared.problem.files.items()})
    return Key(digest=sha256(json.dumps(parts))[:32])


def _without_comments(source: str) -> str:
    try:
        return ast.dump(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):  # A file that is never imported need not parse.
        return source


class FolderMemory:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: Key) -> str | None:
        with contextlib.suppress(OSError):
            return (self.folder / f"{key.digest}.json").read_text(encoding="utf-8-sig", errors="replace")
        return None

    def write(self, key: Key, text: str) -> None:
        with contextlib.suppress(OSError):  # The run itself has succeeded.
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_whole(self.folder, {f"{key.digest}.json": text})


class RedisMemory:
    def __init__(self, connection: Connection) -> None:
        self.redis = connection.redis

    def read(self, key: Key) -> str | None:
        stored: str | None = self.redis.get(keys.memory(key.digest))
        return stored

    def write(self, key: Key, text: str) -> None:
        self.redis.set(keys.memory(key.digest), text, ex=KEPT_S)
