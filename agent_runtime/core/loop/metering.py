"""Charges each LLM call to the agent that makes it, and to every agent that has delegated the work to it."""

import json
import math
import threading

from agent_runtime.contracts.conversation import DEFAULT_USD, Budget, LlmUse, Request
from agent_runtime.contracts.envelope import Caller, new_id
from agent_runtime.core.context import Context
from agent_runtime.errors import BudgetError
from agent_runtime.llm.meter import Meter, affordable_room, highest_cost
from agent_runtime.llm.prices import Pricing
from agent_runtime.llm.sizing import least_room

DELEGATES_AT_ONCE = 4

_reserving = threading.Condition()
_under_way: dict[str, str] = {}
"""For each reservation that this process holds, the message at the top of its chain of callers."""


def as_caller(context: Context) -> Caller:
    limits = context.card.limits
    return Caller(
        agent=context.card.name,
        id=context.message.id,
        depth=limits.depth,
        tokens=limits.tokens,
        usd=limits.usd or _default_usd(context),
        left_s=None if math.isinf(left := left_s(context)) else left,
    )


def _default_usd(context: Context) -> float | None:
    """A custom agent may spend on a message what a run may on a problem. A built-in one is given its budget."""
    if not context.toolkit:
        return None
    return context.llms.budget.usd if context.llms else DEFAULT_USD


def left_s(context: Context) -> float:
    limits = (context.card.limits.seconds, *(caller.left_s for caller in context.message.callers[-1:]))
    return min((s for s in limits if s is not None), default=math.inf) - context.progress.clock.spent_s


def spent(context: Context, message_id: str) -> tuple[int, float]:
    """Returns tokens and dollars, by that message's agent and its delegates, over all its deliveries."""
    charges = [json.loads(text) for text in context.dependencies.journal.all(f"spent:{message_id}").values()]
    return sum(tokens for tokens, _ in charges), round(sum(usd for _, usd in charges), 6)


def left(context: Context) -> Budget:
    """Returns what is left. It is read afresh for each call, since parallel delegates draw on the same account."""
    budget = Budget(seconds=left_s(context))
    for account in _accounts(context):
        tokens, usd = spent(context, account.id)
        usd_left = account.usd - usd if account.usd else None
        budget = budget.within(Budget(tokens=(account.tokens or math.inf) - tokens, usd=usd_left))
    return budget


def charge(context: Context, tokens: int, usd: float | None, key: str | None = None) -> None:
    """Charging under the same key again changes nothing."""
    for account in _accounts(context):
        context.dependencies.journal.put(f"spent:{account.id}", key or new_id(), json.dumps([tokens, usd or 0]))


def _accounts(context: Context) -> list[Caller]:
    return [account for account in (*context.message.callers, as_caller(context)) if account.tokens or account.usd]


class SharedMeter(Meter):
    """Reserves each call's highest cost before it is made, so that simultaneous calls cannot each spend all that is
    left. A call whose process dies stays charged at that cost."""

    def __init__(self, context: Context, own: Meter) -> None:
        super().__init__(Budget(seconds=min(own.left_s, left_s(context))))
        self.context, self.own, self._key = context, own, ""
        self._chain = next((account.id for account in _accounts(context)), "")

    def fitted(self, request: Request, pricing: Pricing | None, least: int = 0) -> Request:
        if not self._chain:
            self.left = self.own.left
            return super().fitted(request, pricing, least)
        with _reserving:
            while not (fitted := self._fitted_now(request, pricing, least)):
                self.context.heartbeat()
                _reserving.wait(0.1)
            key, usd = new_id(), highest_cost(fitted, pricing) if pricing else 0
            charge(self.context, fitted.estimated_tokens + fitted.cap, usd, key)
            self._key, _under_way[key] = key, self._chain
        return fitted

    def _fitted_now(self, request: Request, pricing: Pricing | None, least: int) -> Request | None:
        """Returns None if the request should wait, since calls that are under way will give most of theirs back."""
        can_wait = self._chain in _under_way.values() and self.left_s > 0
        self.left = self.own.left.within(left(self.context))
        if self.context.message.callers:
            # Delegates on other replicas cannot wait for this reservation, so its room for thinking leaves them some.
            share, _ = affordable_room(request, pricing, self.left.share(DELEGATES_AT_ONCE))
            fewest = max(request.max_output_tokens, least_room(request, request.effort), least)
            request = request.with_cap(min(max(share, fewest), request.cap))
        try:
            fitted = super().fitted(request, pricing, least)
        except BudgetError:
            if can_wait:
                return None
            raise
        return None if can_wait and fitted.cap < request.cap else fitted

    def charge(self, use: LlmUse) -> None:
        self.own.charge(use)
        try:
            charge(self.context, use.usage.total_tokens, use.counted_usd, self._key)
        finally:
            self.release()

    def release(self) -> None:
        if self._key:
            with _reserving:
                del _under_way[self._key]
                self._key = ""
                _reserving.notify_all()
