"""Kernel-gen's workbench: numbered drafts of one kernel, and tools that edit them and try them on the runner."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from agent_runtime.contracts.base import Contract, Declared
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.search import LlmAttempt
from agent_runtime.contracts.tasks import Situation
from agent_runtime.contracts.workbench import Action, DraftJob, TryJob, TryResult
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.tool import DRAFT, TRY_OUT, Returned, Tool
from agent_runtime.errors import InputError

GROUP = "workbench"
MOST_DRAFT_CHARACTERS, MOST_SHOWN_CHARACTERS = 200_000, 16_000


class _Nothing(Declared):
    pass


class _Code(Declared):
    code: str


class _Edit(Declared):
    old: str = Field(min_length=1)
    new: str = ""


class _From(Declared):
    first_line: int = Field(default=1, ge=1)


class _Number(Declared):
    draft: int


class _Depth(Declared):
    thorough: bool = False


class _Start(Declared):
    schedule: dict[str, int | bool] = Field(default_factory=dict)
    show: bool = True


_TUNABLE = ("tile", "width", "resident", "streaming", "prefetch", "products", "winograd", "flash", "algebra")


@dataclass(eq=False)
class _Draft:
    code: str
    is_right: bool | None = None
    """Whether it has passed all its checks, if it has had any. A failure while it is timed counts too."""
    score: float = math.inf
    """Its time in ms, or else its scorecard's charge. A time is scaled by the rival's, so that a machine that drifts
    between two timings does not reorder drafts."""


@dataclass
class Workbench:
    situation: Situation
    calls_left: int
    """Only the calls that go to the runner count."""
    left_s: Callable[[], float]
    earlier: LlmAttempt | None = None
    """The attempt that is being repaired or improved, which becomes draft 1."""
    drafts: list[_Draft] = field(default_factory=list)
    _current: int = 0

    def __post_init__(self) -> None:
        if self.earlier and self.earlier.code:
            # The gates have judged it, so it is the one to time the next draft beside.
            self.drafts.append(_Draft(self.earlier.code, self.earlier.is_correct or None, self.earlier.score))
            self._current = 1

    @property
    def tools(self) -> list[Tool[Any, Any]]:
        machine = self.situation.inspection.prepared.machine
        timing = "Times the draft beside the fastest right one so far, or else eager. It does not check values."
        assembly = "Profiles the draft: the share of time in each of its hot loops, with their assembly."
        if machine.emulates:
            timing = "Gives the draft's scorecard, since nothing can be timed here."
        if machine.aim.device != "cpu":
            assembly = "Gives the compiler's report on each launch: grid, registers, spills and shared memory."
        checking = (
            "Builds the draft, and compares it with the reference on a few input sets, masks and NaNs among them. "
            "`thorough` takes longer, and runs every gate but the timing."
        )
        tools = [
            _tool("write", _Code, "Makes a new draft from the whole code.", lambda _, given: self.add(given.code)),
            _tool("edit", _Edit, "Makes a new draft, with the one place that reads `old` changed.", self._edit),
            _tool("show", _From, "Returns the draft's code.", lambda _, given: self._shown(given.first_line)),
            _tool("restore", _Number, "Goes back to an earlier draft.", self._restore),
            _tool("build", _Nothing, "Only builds the draft.", lambda context, _: self._try(context, "build")),
            _tool("check", _Depth, checking, self._check),
            _tool("time", _Nothing, timing, lambda context, _: self._try(context, "time")),
            _tool("assembly", _Nothing, assembly, lambda context, _: self._try(context, "assembly")),
        ]
        if schedule := self.situation.schedule:
            now = ", ".join(f"{name}={str(getattr(schedule, name)).lower()}" for name in _TUNABLE)
            about = f"Makes a draft of the generator's kernel. `schedule` changes any of: {now}."
            tools.append(_tool("start_from_generator", _Start, about, self._start))
        return tools

    def add(self, code: str) -> str:
        if len(code) > MOST_DRAFT_CHARACTERS:
            raise InputError(f"the code has {len(code):,} characters, and the limit is {MOST_DRAFT_CHARACTERS:,}")
        self.drafts.append(_Draft(code.replace("\r\n", "\n")))
        self._current = len(self.drafts)
        return f"Draft {self._current}."

    def code_of(self, number: int | None = None) -> str:
        """Returns the code of that draft, or of the current one."""
        return self._draft(number).code

    def best(self) -> str | None:
        """Returns what to submit if the conversation is cut short: the best right draft, or else the latest.

        The earlier attempt's code is never returned, since the gates have had it.
        """
        new = [draft for draft in reversed(self.drafts) if not (self.earlier and draft.code == self.earlier.code)]
        found = min((draft for draft in new if draft.is_right), key=lambda draft: draft.score, default=None)
        return (found or new[0]).code if new else None

    def _draft(self, number: int | None = None) -> _Draft:
        if not self.drafts:
            raise InputError("there is no draft yet; `write` makes one")
        if number is not None and not 1 <= number <= len(self.drafts):
            raise InputError(f"there is no draft {number}; they run from 1 to {len(self.drafts)}")
        return self.drafts[(number or self._current) - 1]

    def _edit(self, _: Context, edit: _Edit) -> str:
        code, old = self.code_of(), edit.old.replace("\r\n", "\n")
        lines = [code.count("\n", 0, found.start()) + 1 for found in re.finditer(f"(?={re.escape(old)})", code)]
        if len(lines) == 1:
            return self.add(code.replace(old, edit.new))
        listed = ", ".join(map(str, lines[:10]))
        where = f"is at lines {listed}; give more of its surroundings" if lines else "is not there"
        raise InputError(f"draft {self._current} is unchanged, since `old` {where}")

    def _shown(self, first_line: int) -> str:
        rest = "".join(self.code_of().splitlines(keepends=True)[first_line - 1 :])
        if len(rest) <= MOST_SHOWN_CHARACTERS:
            return rest
        part = rest[:MOST_SHOWN_CHARACTERS].rpartition("\n")[0] or rest[:MOST_SHOWN_CHARACTERS]
        next_line = first_line + part.count("\n") + 1
        return f"{part}\n[`show` with first_line {next_line} gives the rest]"

    def _restore(self, _: Context, given: _Number) -> str:
        self._draft(given.draft)
        self._current = given.draft
        return f"Draft {given.draft}."

    def _start(self, context: Context, start: _Start) -> str:
        if unknown := [name for name in start.schedule if name not in _TUNABLE]:
            raise InputError(f"a schedule has no `{unknown[0][:40]}`; it has {', '.join(_TUNABLE)}")
        assert self.situation.schedule
        for name, value in start.schedule.items():
            is_switch = isinstance(getattr(self.situation.schedule, name), bool)
            if not (value in (0, 1) if is_switch else 0 < value <= 2**20 and not value & (value - 1)):
                raise InputError(f"`{name}` must be {'true or false' if is_switch else 'a power of two up to 2**20'}")
        self._charge()
        inspection, schedule = self.situation.inspection, dict(self.situation.schedule) | start.schedule
        job = DraftJob(prepared=inspection.prepared, graph=inspection.graph, schedule=Schedule.model_validate(schedule))
        told = self.add(dispatch(context, DRAFT, job).code)
        return f"{told}\n{self._shown(1)}" if start.show else told

    def _check(self, context: Context, depth: _Depth) -> str:
        return self._try(context, "check all" if depth.thorough else "check")

    def _try(self, context: Context, action: Action) -> str:
        draft, lines = self._draft(), list[str]()
        self._charge()
        rival = self._leader(draft) if action == "time" else None
        result = self._run(context, action, rival)
        if rival and result.rival_failed:
            lines.append(f"Draft {self.drafts.index(rival) + 1} failed as its rival, and is out: {result.text}")
            rival.is_right, rival = False, None
            result = self._run(context, action, None)
        if action in ("check", "check all") or (action == "time" and not result.passed):
            draft.is_right = result.passed and draft.is_right is not False
        label = f"Draft {self._current}"
        draft.score = result.charge or draft.score
        if result.time_ms and result.rival_ms:
            draft.score = result.time_ms * (rival.score / result.rival_ms if rival else 1)
            label += f" beside draft {self.drafts.index(rival) + 1}" if rival else " beside eager"
        lines.append(f"{label}: {result.text}")
        if self.calls_left <= 5:
            lines.append(f"{self.calls_left} calls to the runner are left.")
        return "\n".join(lines)

    def _run(self, context: Context, action: Action, rival: _Draft | None) -> TryResult:
        inspection, left_s = self.situation.inspection, self.left_s()
        job = TryJob(
            prepared=inspection.prepared,
            graph=inspection.graph,
            code=self.code_of(),
            action=action,
            allow_ops=self.situation.allow_ops,
            rival=rival.code if rival else None,
            number=self.calls_left,
            time_limit_s=None if math.isinf(left_s) else max(left_s, 0),
        )
        return dispatch(context, TRY_OUT, job)

    def _leader(self, but: _Draft) -> _Draft | None:
        if self.situation.inspection.prepared.machine.emulates:
            return None
        timed = (draft for draft in self.drafts if draft.is_right and draft.score < math.inf and draft is not but)
        return min(timed, key=lambda draft: draft.score, default=None)

    def _charge(self) -> None:
        if not self.calls_left:
            raise InputError("the calls to the runner are used up; submit your best draft")
        self.calls_left -= 1


def _tool(name: str, takes: type[Contract], description: str, work: Callable[[Context, Any], str]) -> Tool[Any, Any]:
    """The drafts are the conversation's own, and the runner changes nothing outside it, so every tool only reads."""
    return Tool(name, "read", takes, Returned, description, lambda *given: Returned(value=work(*given)), GROUP)
