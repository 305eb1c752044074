"""The requests and answers of the agents' LLM tasks. Only the workflow sends these."""

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import Budget
from agent_runtime.contracts.problem import Inspection
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.contracts.scorecard import Scorecard
from agent_runtime.contracts.search import Idea, LlmAttempt, Move
from agent_runtime.contracts.verdict import Breakdown, Resources, Timing


class Tried(Contract):
    idea: str
    results: tuple[str, ...]


class Situation(Contract):
    """What every agent is told."""

    inspection: Inspection
    timing: Timing | None = None
    """The timing of the generator's kernel if there is one, or else of the reference."""
    generated: str = ""
    """An excerpt of the generator's kernel."""
    schedule: Schedule | None = None
    """The schedule of that kernel."""
    generator_said: str
    profile: str = ""
    breakdown: Breakdown | None = None
    """Where the times in `timing` go."""
    resources: tuple[Resources, ...] = ()
    best_ms: float | None = None
    scorecard: Scorecard | None = None
    """The scorecard to beat, where the hardware is absent."""
    allow_ops: tuple[str, ...] = ()
    lessons: tuple[str, ...] = ()
    history: tuple[Tried, ...] = ()


class Task(Contract):
    allowance: Budget
    """The task's share of the budget. Stored steps fix the field's name."""
    situation: Situation


class ProposeTask(Task):
    earlier_ideas: tuple[Idea, ...] = ()
    best: LlmAttempt | None = None
    """The attempt that leads, unless the generator's kernel or a baseline does."""
    bar_ms: float | None = None
    """An idea that is expected to take this long is not tried."""


class Answer(Contract):
    fault: str | None = None
    """Why the answer is empty. A provider's failure is an error, not a fault."""
    out_of_budget: bool = False


class Proposal(Answer):
    outlook: str = ""
    ideas: tuple[Idea, ...] = ()


class SketchTask(Task):
    idea: Idea


class Sketch(Answer):
    text: str = ""
    skills: tuple[str, ...] = ()
    """The skills that the designer read, which kernel-gen then gets without asking."""
    predicted_ms: float | None = None


class WriteTask(SketchTask):
    sketch: Sketch
    move: Move
    earlier: LlmAttempt | None = None
    tool_calls: int = 0
    """How often it may use the workbench."""


class Written(Answer):
    code: str = ""
    stopped: str | None = None
    """Why the LLM sees no way to improve on the earlier code."""
    tool_calls: int = 0
    """How often it used the workbench."""
    cut_short: str | None = None
    """Why the conversation ended before the LLM chose a draft. The code is then its best one."""


class DiagnoseTask(Task):
    attempt: LlmAttempt


class Diagnosis(Answer):
    advice: str = ""
    lesson: str = ""
