"""What a piece of work may still spend on models. It is asked before every call."""

import math
import time
from dataclasses import dataclass, field

from agent_runtime.contracts.conversation import ModelUse, Request, Usage
from agent_runtime.errors import BudgetError, InputError
from agent_runtime.llm.settings import Price

FEWEST_OUTPUT_TOKENS = 256


@dataclass
class Budget:
    tokens: float = math.inf
    usd: float = math.inf
    seconds: float = math.inf
    _started: float = field(default_factory=time.monotonic)

    @property
    def left_s(self) -> float:
        return self.seconds - (time.monotonic() - self._started)

    def fitted(self, request: Request, model: str, price: Price | None) -> Request:
        """The request, with its answer limited to what can be paid for. Raises `BudgetError` if that is too little."""
        if self.left_s <= 0:
            raise BudgetError(f"the time budget is spent before step {request.step}")
        needed = request.estimated_tokens
        room = {"token": self.tokens - needed}
        if self.usd < math.inf:
            if price is None:
                raise InputError(f"a budget in dollars needs a price for {model}; give it under [models.prices]")
            left = self.usd - max(price.of(Usage(input_tokens=needed)), price.of(Usage(cache_write_tokens=needed)))
            room["money"] = left * 1e6 / price.output if price.output else math.copysign(math.inf, left)
        tightest = min(room, key=room.__getitem__)
        if room[tightest] < min(FEWEST_OUTPUT_TOKENS, request.max_output_tokens):
            raise BudgetError(f"the {tightest} budget has too little left for step {request.step}")
        return request.model_copy(update={"max_output_tokens": int(min(request.max_output_tokens, room[tightest]))})

    def charge(self, use: ModelUse) -> None:
        self.tokens -= use.usage.total_tokens
        self.usd -= use.cost_usd or 0
