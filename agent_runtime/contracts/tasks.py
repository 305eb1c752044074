"""What the agents' model policies take and give. Only the workflow sends these."""

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.conversation import Budget
from agent_runtime.contracts.problem import Inspection
from agent_runtime.contracts.search import Idea, LlmAttempt, Move
from agent_runtime.contracts.verdict import Resources, Timing


class Tried(Contract):
    idea: str
    results: tuple[str, ...]


class Situation(Contract):
    """What every agent is told."""

    inspection: Inspection
    timing: Timing | None = None
    """Of the generator's kernel if there is one, else of the reference itself."""
    generated: str = ""
    """The heart of the generator's kernel."""
    generator_said: str
    profile: str = ""
    resources: tuple[Resources, ...] = ()
    best_ms: float | None = None
    """The time to beat."""
    allow_ops: tuple[str, ...] = ()
    lessons: tuple[str, ...] = ()
    history: tuple[Tried, ...] = ()


class Task(Contract):
    allowance: Budget
    """The task's share of the budget. Stored steps fix the field's name."""
    situation: Situation


class Answer(Contract):
    fault: str | None = None
    """Why there is nothing else here. A provider's failure is not one of these: it is an error."""
    out_of_budget: bool = False


class Proposal(Answer):
    outlook: str = ""
    ideas: tuple[Idea, ...] = ()


class SketchTask(Task):
    idea: Idea


class Sketch(Answer):
    text: str = ""
    skills: tuple[str, ...] = ()
    """Those that the designer read, which kernel-gen then gets without asking."""


class WriteTask(SketchTask):
    sketch: Sketch
    move: Move
    earlier: LlmAttempt | None = None


class Written(Answer):
    code: str = ""
    stopped: str | None = None
    """Why it sees no way to improve on the earlier code."""


class DiagnoseTask(Task):
    attempt: LlmAttempt


class Diagnosis(Answer):
    advice: str = ""
    lesson: str = ""
