"""Holds LLM calls to a budget."""

import time
from collections.abc import Callable

from agent_runtime.contracts.conversation import Budget, LlmUse, Request, Usage
from agent_runtime.errors import BudgetError
from agent_runtime.llm.prices import Pricing
from agent_runtime.llm.sizing import least_room, squeezed


class Meter:
    """A budget that is being spent. It is asked before every call, and charged after it."""

    def __init__(self, budget: Budget | None = None, queued_s: Callable[[], float] = lambda: 0) -> None:
        """`queued_s` returns the time so far that the budget does not count."""
        self.left, self._queued_s = budget or Budget(), queued_s
        self._deadline = time.monotonic() + self.left.seconds - queued_s()

    @property
    def left_s(self) -> float:
        return self._deadline + self._queued_s() - time.monotonic()

    def fitted(self, request: Request, pricing: Pricing | None, least: int = 0) -> Request:
        """Returns the request, with its cap and its effort cut to what can be paid for.

        Raises `BudgetError` if that cap is too small to be of use, or is under `least`. An LLM with no price is held
        to the tokens and the time alone.
        """
        if self.left_s <= 0:
            raise BudgetError(f"the time budget is spent before step {request.step}")
        room, tightest = affordable_room(request, pricing, self.left)
        fitted = squeezed(request, max(room, 0))
        if room < (needed := max(least_room(request, fitted.effort), min(least, request.cap))):
            raise BudgetError(
                f"the {tightest} budget has too little left for step {request.step}: "
                f"its reply needs room for {needed:,} tokens, and {max(room, 0):,} can be paid for"
            )
        return fitted

    def charge(self, use: LlmUse) -> None:
        self.left = self.left.less([use])


def affordable_room(request: Request, pricing: Pricing | None, budget: Budget) -> tuple[int, str]:
    """Returns how much of the request's cap the budget can pay for, and the name of its tightest limit."""
    usd, room = budget.usd, {"token": budget.tokens - request.estimated_tokens}
    if pricing and usd is not None and (whole := highest_cost(request, pricing)) > max(usd, 0):
        prompt = highest_cost(request.with_cap(0), pricing)
        room["money"] = request.cap * (usd - prompt) / (whole - prompt) if usd > prompt else -1
    tightest = min(room, key=room.__getitem__)
    return int(min(room[tightest], request.cap)), tightest


def highest_cost(request: Request, pricing: Pricing) -> float:
    """Returns the cost if nothing is read from the cache and the answer takes all its room."""
    prompt, answer = request.estimated_tokens, request.cap
    return max(
        pricing(Usage(input_tokens=prompt, output_tokens=answer)),
        pricing(Usage(cache_write_tokens=prompt, output_tokens=answer)),
    )
