"""A call to an LLM, its answer and its budget, in terms that no provider owns."""

import json
import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt

from agent_runtime.contracts.base import Contract
from agent_runtime.units import counted

Level = Literal["complex", "standard", "fast"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stop = Literal["done", "length", "refusal"]
Outcome = Literal["done", "turn limit", "length", "refusal"]
DEFAULT_USD, DEFAULT_SUITE_USD = 5.0, 25.0


def estimated_tokens(text: str) -> int:
    """Code runs to between three and four characters a token, so this errs on the high side.

    It counts bytes, since other scripts take about a token a character.
    """
    return -(-len(text.encode(errors="replace")) // 3)


class ToolSpec(Contract):
    name: str
    description: str
    parameters: dict[str, Any]


class ToolCall(Contract):
    id: str
    name: str
    arguments: str
    """The arguments as the LLM wrote them, which may not be JSON."""

    def as_object(self) -> str:
        """Returns the arguments to send back, since a server refuses a history whose arguments it cannot parse."""
        try:
            return self.arguments if isinstance(json.loads(self.arguments), dict) else "{}"
        except ValueError:
            return "{}"


class Message(Contract):
    role: Literal["user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    answers: str | None = None
    """For a tool's result, the call's id."""
    is_error: bool = False
    native: dict[str, list[dict[str, Any]]] = {}
    """An assistant's turn as its provider gave it, by that provider's name. Signed reasoning must go back unchanged."""
    # It is kept out of `repr`, by which the steps of a custom agent's recordings are named.
    thinking_tokens: int = Field(default=0, repr=False)
    """The size of that reasoning, which is billed again as input."""

    def without_thinking(self) -> "Message":
        return self.model_copy(update={"native": {}, "thinking_tokens": 0})


class Request(Contract):
    step: str
    """Names the call within its run. A recording is replayed by this, so that editing a prompt does not spoil it."""
    run: str = Field(default="", exclude=True)
    """The trace that the call belongs to, which keeps runs apart in a relay's folder."""
    level: Level = "standard"
    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    max_output_tokens: int = 16_000
    """The room for the reply's text and tool calls."""
    thinking_tokens: int = 0
    """The room for thinking. Callers leave this and `effort` alone: they depend on the provider and the budget."""
    effort: Effort | None = None
    stream: bool | None = None
    """None leaves the choice to the settings."""

    @property
    def estimated_tokens(self) -> int:
        fields = {"system": True, "tools": True, "messages": {"__all__": {"text", "tool_calls"}}}
        thinking = sum(message.thinking_tokens for message in self.messages if message.native)
        return estimated_tokens(self.model_dump_json(include=fields)) + thinking  # type: ignore[arg-type]

    @property
    def cap(self) -> int:
        """Returns the limit that the provider is given, which covers thinking and text together."""
        return self.max_output_tokens + self.thinking_tokens

    def with_cap(self, cap: int) -> "Request":
        text = min(self.max_output_tokens, cap)
        return self.model_copy(update={"max_output_tokens": text, "thinking_tokens": cap - text})


class Usage(Contract):
    input_tokens: int = 0
    """This leaves out the tokens that were read from or written to the provider's cache."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    """This includes the reasoning."""
    estimated: bool = False
    """The provider gave no counts, so these come from the lengths of the texts."""

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class Refusal(Contract):
    """Why a provider declined a request, in its own words. It may give neither part."""

    category: str = ""
    explanation: str = ""

    def __str__(self) -> str:
        reason = self.explanation or "it gave no explanation"
        return f"{reason} (category: {self.category})" if self.category else reason


class Reply(Contract):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    stop: Stop = "done"
    refusal: Refusal | None = None
    out_of_room: str = ""
    """If thinking used up the cap, and nothing is left to try, this says so and names the settings to change."""
    usage: Usage | None = None
    provider: str = ""
    model: str = ""
    native: list[dict[str, Any]] = []

    @property
    def thinking_tokens(self) -> int:
        """Estimates the output that was billed and is neither text nor a tool call."""
        shown = estimated_tokens(self.text + "".join(call.arguments for call in self.tool_calls))
        return max(self.usage.output_tokens - shown, 0) if self.usage else 0

    @property
    def why_final(self) -> str:
        """Says why there is no answer if it must not be asked for again, and is empty otherwise."""
        if self.stop == "refusal":
            return f"the model refused: {self.refusal or Refusal(explanation=self.text[:1000])}"
        return self.out_of_room

    def message(self) -> Message:
        said = Message(role="assistant", text=self.text, tool_calls=self.tool_calls)
        signed = {"native": {self.provider: self.native}, "thinking_tokens": self.thinking_tokens}
        return said.model_copy(update=signed) if self.native else said


class Transcript(Contract):
    """What was said in one run of the tool loop, and how it ended."""

    messages: tuple[Message, ...]
    replies: tuple[Reply, ...]
    ending: Outcome

    @property
    def last(self) -> Reply:
        return self.replies[-1]


class LlmUse(Contract):
    """One try at one provider, whether it answered or not."""

    step: str
    provider: str
    model: str
    duration_s: float
    usage: Usage = Usage()
    cost_usd: float | None = None
    """None where the LLM has no known price."""
    recorded_usd: float | None = None
    """For a replayed call, which costs nothing, what it cost when it was recorded."""
    error: str | None = None
    stop: Stop | None = None
    refusal: Refusal | None = None
    effort: Effort | None = None
    max_output_tokens: int | None = None
    """The cap that was sent, on thinking and text together."""

    @property
    def counted_usd(self) -> float:
        """Returns what counts against a cap in dollars."""
        return self.cost_usd or self.recorded_usd or 0


class Budget(Contract):
    """What some work may still spend on LLMs: a search, one of its steps, or an agent's message."""

    step: str = ""
    """For one step's share, the name of its calls in a recording or a relay's folder."""
    tokens: float = math.inf
    usd: float | None = None
    seconds: float = math.inf

    def share(self, ways: int) -> "Budget":
        """Returns the part of one of several tasks that run at the same time."""
        usd = None if self.usd is None else self.usd / ways
        return Budget(tokens=self.tokens / ways, usd=usd, seconds=self.seconds)

    def less(self, uses: Sequence[LlmUse], seconds: float = 0) -> "Budget":
        tokens = self.tokens - sum(use.usage.total_tokens for use in uses)
        usd = None if self.usd is None else self.usd - sum(use.counted_usd for use in uses)
        return Budget(tokens=tokens, usd=usd, seconds=self.seconds - seconds)

    def within(self, other: "Budget") -> "Budget":
        """Returns the lower of each pair of limits."""
        usd = min((cap for cap in (self.usd, other.usd) if cap is not None), default=None)
        return Budget(tokens=min(self.tokens, other.tokens), usd=usd, seconds=min(self.seconds, other.seconds))


class SearchBudget(Contract):
    """What one run may spend on LLMs. Each limit is checked before every call."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    attempts: int = Field(default=6, ge=1, le=200)
    """How many kernels LLMs are asked to write."""
    parallel: int = Field(default=2, ge=1, le=8)
    tool_calls: int = Field(default=30, ge=0, le=200)
    """How often kernel-gen may use its workbench in one attempt. With 0 it writes without running anything."""
    tokens: PositiveInt = 1_000_000
    usd: float | None = Field(default=DEFAULT_USD, gt=0)
    """This cap only counts the LLMs that have a price."""
    seconds: float = Field(default=1800, gt=0)
    """The time from the search's start, including its gates but not time in a stack's queues."""
    suite_usd: float | None = Field(default=None, gt=0, exclude_if=lambda usd: usd is None)
    """The cap on all the problems of a suite, or all the kernels of a model. None stands for $25."""

    def for_one_run(self) -> "SearchBudget":
        """Returns this budget with the lower of its two dollar caps as `usd`."""
        usd = min(filter(None, (self.usd, self.suite_usd)), default=None)
        return self.model_copy(update={"usd": usd, "suite_usd": None})

    def __str__(self) -> str:
        money = f"${self.usd:g}, " if self.usd else ""
        return f"{counted(self.attempts, 'attempt')}, {counted(self.tokens, 'token')}, {money}{self.seconds:g} s"
