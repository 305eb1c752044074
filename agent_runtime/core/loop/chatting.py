"""Answers a person in words, which every agent that has an LLM can do."""

from agent_runtime.contracts.conversation import Budget
from agent_runtime.contracts.messages import Chat
from agent_runtime.contracts.problem import sha256
from agent_runtime.core.agent import Handler
from agent_runtime.core.context import Context
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import nonempty
from agent_runtime.errors import ProviderError, TooLargeError

MOST_CHARACTERS, MOST_TOKENS = 20_000, 60_000


def budget_for(words: str, context: Context, kind: str) -> Budget:
    """Returns a small share of what a run may spend."""
    if len(words) > MOST_CHARACTERS:
        raise TooLargeError(f"the text has {len(words):,} characters, and the limit is {MOST_CHARACTERS:,}")
    if not context.llms:
        raise ProviderError(f"the {context.card.name} has no model, so it cannot converse")
    budget = context.llms.budget
    step = f"{sha256(words)[:6]}.{kind}"
    return Budget(step=step, tokens=min(budget.tokens, MOST_TOKENS), usd=budget.usd, seconds=budget.seconds)


def chat(context: Context, request: Chat) -> Chat:
    consultation = Consultation(context, budget_for(request.message, context, f"chat.{context.card.name}"))
    return Chat(message=consultation.ask("chat", nonempty, 4000, message=request.message))


CHAT = Handler("chat", Chat, Chat, chat)
