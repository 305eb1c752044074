"""The two uses of an LLM in analysis: explaining a result, and routing a question that fits no rule."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from agent_runtime.analysis.contracts import Explained, Route
from agent_runtime.analysis.rules.routing import ROUTES
from agent_runtime.core.context import Context
from agent_runtime.core.loop.chatting import budget_for
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.loop.readiness import why_no_llm
from agent_runtime.core.replies import BadReplyError, clipped, nonempty
from agent_runtime.errors import BudgetError, ProviderError

Told = TypeVar("Told", bound=Explained)
Read = TypeVar("Read")
MOST_CHARACTERS, MOST_FACTS = 2000, 12_000
_WORDED = frozenset({"summary", "evidence", "text", "title", "assumes", "reason", "story", "label", "speedup"})
_FIGURE = re.compile(r"(?<![\w.])\d[\d,]*(?:\.\d+)?")
_SMALL_COUNTS = frozenset(map(float, range(11)))


def explained(context: Context, told: Told, question: str) -> Told:
    """Adds an LLM's explanation to the result, or a note that says why there is none."""
    facts = clipped("\n".join(dict.fromkeys(_facts(told.model_dump(mode="json")))), MOST_FACTS)

    def read(reply: str) -> str:
        if invented := sorted(_figures(reply) - _figures(f"{facts} {question}") - _SMALL_COUNTS):
            raise BadReplyError(f"it gives a figure that is not among the findings: {invented[0]:g}")
        return clipped(nonempty(reply), MOST_CHARACTERS)

    try:
        return told.model_copy(update={"explanation": _asked(context, "explain", read, question, facts=facts)})
    except (BadReplyError, BudgetError, ProviderError) as error:
        return told.model_copy(update={"notes": (*told.notes, f"There is no explanation: {error}.")})


def route_by_llm(context: Context, question: str) -> Route | None:
    def read(reply: str) -> Route:
        words = re.findall("[a-z]+", reply.lower().replace("analyze", "analyse"))
        if len(named := [route for route in ROUTES if route in words]) != 1:
            raise BadReplyError(f"the reply must be one of {', '.join(ROUTES)}")
        return named[0]

    try:
        return _asked(context, "route", read, question)
    except (BadReplyError, BudgetError, ProviderError):
        return None


def _asked(context: Context, task: str, read: Callable[[str], Read], question: str, **facts: str) -> Read:
    if not context.llms:
        raise ProviderError(why_no_llm())
    budget = budget_for(" ".join([question, *facts.values()]), context, f"{task}.{context.card.name}")
    return Consultation(context, budget, preamble="analysis").ask(task, read, 2000, question=question, **facts)


def _facts(value: Any, key: str = "") -> list[str]:
    """Returns the sentences of a result, which already hold its figures as a reader should see them."""
    if isinstance(value, dict):
        if value.keys() >= {"what", "topic"}:
            return [f"not in the input: {value['what']}"]
        return [fact for name, part in value.items() for fact in _facts(part, name)]
    if isinstance(value, list):
        return [fact for part in value for fact in _facts(part, key)]
    if key == "speedup" and value:
        return [f"predicted speed-up, at most: {value:.2f}x"]
    return [f"{key}: {value}"] if key in _WORDED and value else []


def _figures(text: str) -> set[float]:
    return {float(figure.replace(",", "")) for figure in _FIGURE.findall(text)}
