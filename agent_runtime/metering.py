"""Every agent's way to a model. It spends the budget of the agent and of all its callers, and leaves a trace."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from agent_runtime.context import Context
from agent_runtime.contracts.conversation import ModelUse, Reply, Request
from agent_runtime.contracts.envelope import Caller, new_id
from agent_runtime.llm.budget import Budget
from agent_runtime.llm.ladder import Ladder
from agent_runtime.llm.provider import Client, OnText
from agent_runtime.llm.settings import ModelSettings


def as_caller(context: Context) -> Caller:
    limits = context.card.limits
    return Caller(
        agent=context.card.name,
        id=context.message.id,
        depth=limits.depth,
        tokens=limits.tokens,
        usd=limits.usd,
        left_s=None if math.isinf(left := left_s(context)) else left,
    )


def left_s(context: Context) -> float:
    limits = (context.card.limits.seconds, *(caller.left_s for caller in context.message.callers[-1:]))
    return min((s for s in limits if s is not None), default=math.inf) - context.progress.clock.spent_s


def spent(context: Context, message_id: str) -> tuple[int, float]:
    """Tokens and dollars, by that message's agent and its delegates, over all its deliveries."""
    charges = [json.loads(text) for text in context.site.journal.all(f"spent:{message_id}").values()]
    return sum(tokens for tokens, _ in charges), round(sum(usd for _, usd in charges), 6)


def left(context: Context) -> Budget:
    """Read afresh for each call, since delegates who work side by side draw on the same account."""
    budget = Budget(seconds=left_s(context))
    for account in _accounts(context):
        tokens, usd = spent(context, account.id)
        budget.tokens = min(budget.tokens, (account.tokens or math.inf) - tokens)
        budget.usd = min(budget.usd, (account.usd or math.inf) - usd)
    return budget


def charge(context: Context, tokens: int, usd: float | None, key: str | None = None) -> None:
    """Charging under the same key again changes nothing."""
    for account in _accounts(context):
        context.site.journal.put(f"spent:{account.id}", key or new_id(), json.dumps([tokens, usd or 0]))


def _accounts(context: Context) -> list[Caller]:
    return [account for account in (*context.message.callers, as_caller(context)) if account.tokens or account.usd]


@dataclass
class Meter:
    context: Context
    settings: ModelSettings
    allowance: Budget = field(default_factory=Budget)
    """A further limit, on these calls alone."""
    clients: Mapping[str, Client] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._clients = dict(self.clients)

    def complete(
        self, request: Request, on_text: OnText = lambda _: None, on_failure: OnText = lambda _: None
    ) -> Reply:
        context, own, shared = self.context, self.allowance, left(self.context)
        budget = Budget(min(own.tokens, shared.tokens), min(own.usd, shared.usd), min(own.left_s, shared.left_s))

        def report(use: ModelUse) -> None:
            own.charge(use)
            charge(context, use.usage.total_tokens, use.cost_usd)
            context.note("model", use)
            if use.error and use.error != "abandoned":
                on_failure(use.error)

        def passing(text: str) -> None:
            context.pulse()
            on_text(text)

        return Ladder(self.settings, budget, report, passing, self._clients).complete(request)
