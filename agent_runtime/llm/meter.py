"""Holds LLM calls to a budget."""

import time

from agent_runtime.contracts.conversation import Budget, LlmUse, Request, Usage
from agent_runtime.errors import BudgetError
from agent_runtime.llm.prices import Pricing

FEWEST_OUTPUT_TOKENS = 256


class Meter:
    """A budget that is being spent. It is asked before every call, and charged after it."""

    def __init__(self, budget: Budget | None = None) -> None:
        self.left = budget or Budget()
        self._deadline = time.monotonic() + self.left.seconds

    @property
    def left_s(self) -> float:
        return self._deadline - time.monotonic()

    def fitted(self, request: Request, pricing: Pricing | None) -> Request:
        """Returns the request, with its answer limited to what can be paid for. Raises `BudgetError` if that is too
        little.

        An LLM with no price is held to the tokens and the time alone.
        """
        if self.left_s <= 0:
            raise BudgetError(f"the time budget is spent before step {request.step}")
        usd, room = self.left.usd, {"token": self.left.tokens - request.estimated_tokens}
        if pricing and usd is not None and (whole := highest_cost(request, pricing)) > max(usd, 0):
            prompt = highest_cost(request.model_copy(update={"max_output_tokens": 0}), pricing)
            share = (usd - prompt) / (whole - prompt) if usd > prompt else 0
            room["money"] = share * request.max_output_tokens
        tightest = min(room, key=room.__getitem__)
        if room[tightest] < min(FEWEST_OUTPUT_TOKENS, request.max_output_tokens):
            raise BudgetError(f"the {tightest} budget has too little left for step {request.step}")
        return request.model_copy(update={"max_output_tokens": int(min(request.max_output_tokens, room[tightest]))})

    def charge(self, use: LlmUse) -> None:
        self.left = self.left.less([use])


def highest_cost(request: Request, pricing: Pricing) -> float:
    """Returns the cost if nothing is read from the cache and the answer takes all its room."""
    prompt, answer = request.estimated_tokens, request.max_output_tokens
    return max(
        pricing(Usage(input_tokens=prompt, output_tokens=answer)),
        pricing(Usage(cache_write_tokens=prompt, output_tokens=answer)),
    )
