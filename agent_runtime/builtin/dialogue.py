"""Keeps the planner's open questions, so that an answer reaches the LLM together with the earlier description."""

import json
import time

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.messages import Chat
from agent_runtime.contracts.problem import sha256
from agent_runtime.core.context import Context
from agent_runtime.core.loop.chatting import MOST_CHARACTERS

MOST_TURNS = 8
SESSIONLESS_S = 3600
"""Without a session, a sender's next message counts as an answer only for this long."""


class SessionChat(Chat):
    session: str | None = Field(default=None, min_length=1, max_length=200, coerce_numbers_to_str=True)


class _Turn(Contract):
    at: float
    words: str
    question: str | None
    """This is None if the planner wrote a reference, which ends the dialogue."""


class Dialogue:
    """The open turns of a session, or of a sender with none. They are stored by message, so redelivery adds none."""

    def __init__(self, context: Context, session: str | None) -> None:
        message = context.message
        self._store, self._id = context.dependencies.memory, message.id
        self._table = f"dialogue:{sha256(json.dumps(session or [message.team, message.sender]))[:32]}"
        stored = {key: _Turn.model_validate_json(text) for key, text in self._store.all(self._table).items()}
        stored.pop(self._id, None)
        self._open: dict[str, _Turn] = {}
        for key, turn in sorted(stored.items(), key=lambda pair: pair[1].at):
            is_open = turn.question is not None and (session or time.time() < turn.at + SESSIONLESS_S)
            self._open = self._open | {key: turn} if is_open else {}
        self._closed = list(stored.keys() - self._open.keys())

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def with_answer(self, words: str) -> str:
        """Returns the whole description so far. If that is too long, its first turn is the last to be left out."""
        parts = [f"{turn.words}\n\nThe planner replied: {turn.question}\n\nThe user: " for turn in self._open.values()]
        while parts and (len(parts) > MOST_TURNS or len("".join(parts) + words) > MOST_CHARACTERS):
            del parts[1 if len(parts) > 1 else 0]
        return "".join(parts) + words

    def record(self, words: str, question: str | None) -> None:
        self._store.put(self._table, self._id, _Turn(at=time.time(), words=words, question=question).model_dump_json())
        self._store.drop(self._table, [*self._closed, *list(self._open)[1:-MOST_TURNS]])
