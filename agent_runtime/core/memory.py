"""Notes in three scopes, and a transcript for each session. Replicas hold none of it."""

import time
from collections.abc import Sequence

from agent_runtime.contracts.asking import Ask, Note, Turn
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Scope
from agent_runtime.contracts.conversation import estimated_tokens
from agent_runtime.contracts.problem import sha256
from agent_runtime.core.context import Context
from agent_runtime.core.ranking import scores
from agent_runtime.errors import InputError, TooLargeError

MOST_NOTES, MOST_NOTE_CHARACTERS, MOST_EXCHANGES = 1000, 4000, 200


class _Exchange(Contract):
    at: float
    asked: str
    answered: str


def _session(context: Context) -> str | None:
    return context.message.read(Ask).session


def _notes(context: Context, scope: Scope) -> str:
    if scope not in (allowed := context.card.memory):
        raise InputError(
            f"{context.card.name} has no `{scope}` memory; its card gives it {', '.join(allowed) or 'none'}"
        )
    # Outside any session, a note lasts for the message and those that it delegates.
    first = next((caller.id for caller in context.message.callers), context.message.id)
    owner = {"session": _session(context) or first, "agent": context.card.name, "team": ""}[scope]
    return f"notes:{context.dependencies.team_name}:{scope}:{owner}"


def remember(context: Context, text: str, scope: Scope) -> None:
    """Keeps a note. Repeating one only makes it recent, and past the limit the oldest notes are dropped."""
    if not (text := text.strip()):
        raise InputError("there is nothing to remember")
    if len(text) > MOST_NOTE_CHARACTERS:
        raise TooLargeError(f"the note has {len(text):,} characters, and the limit is {MOST_NOTE_CHARACTERS:,}")
    store, table = context.dependencies.memory, _notes(context, scope)
    note = Note(text=text, scope=scope, agent=context.card.name, at=time.time())
    store.put(table, sha256(text)[:24], note.model_dump_json(), lasting=scope != "session")
    ages = {key: Note.model_validate_json(stored).at for key, stored in store.all(table).items()}
    store.drop(table, sorted(ages, key=ages.__getitem__)[:-MOST_NOTES])


def recall(context: Context, query: str, scopes: Sequence[Scope], limit: int, fills: bool = False) -> list[Note]:
    """Returns the best matches, the newer of equals first. With no query, or `fills`, the newest fill the list."""
    tables = (context.dependencies.memory.all(_notes(context, scope)) for scope in scopes)
    notes = [Note.model_validate_json(stored) for table in tables for stored in table.values()]
    ranked = sorted(
        zip(scores(query, [note.text for note in notes]), notes, strict=True), key=lambda p: (p[0], p[1].at)
    )
    return [note for score, note in reversed(ranked) if score or fills or not query.strip()][:limit]


def _transcript(context: Context) -> str:
    return f"transcript:{context.dependencies.team_name}:{context.card.name}:{_session(context)}"


def _exchanges(context: Context) -> dict[str, _Exchange]:
    stored = context.dependencies.memory.all(_transcript(context))
    found = {key: _Exchange.model_validate_json(text) for key, text in stored.items()}
    return dict(sorted(found.items(), key=lambda pair: pair[1].at))


def history(context: Context) -> list[Turn]:
    """Returns what came before this message, trimmed to fit the card's limit."""
    if (turns := context.message.read(Ask).history) is None:
        turns = ()
        for key, exchange in _exchanges(context).items() if _session(context) else ():
            if key != context.message.id:
                turns += (Turn(role="user", content=exchange.asked), Turn(role="assistant", content=exchange.answered))
    return trimmed(turns, context.card.limits.history_tokens)


def trimmed(turns: Sequence[Turn], tokens: int) -> list[Turn]:
    """Returns the instructions, and the newest turns that fit. A long turn is cut, so that others have room."""
    most, recent = 3 * tokens // 2 - 10, list[Turn]()
    for turn in reversed([turn for turn in turns if turn.role != "system" and turn.content.strip()]):
        text = turn.content if len(turn.content) <= most else f"{turn.content[: max(most, 0)]} [cut]"
        if (tokens := tokens - estimated_tokens(text)) < 0:
            break
        recent.append(Turn(role=turn.role, content=text))
    while recent and recent[-1].role != "user":  # Providers want a conversation to start with the user.
        recent.pop()
    return [*(turn for turn in turns if turn.role == "system"), *reversed(recent)]


def transcribe(context: Context, asked: str, answered: str) -> None:
    if _session(context):
        store, table = context.dependencies.memory, _transcript(context)
        store.put(
            table, context.message.id, _Exchange(at=time.time(), asked=asked, answered=answered).model_dump_json()
        )
        store.drop(table, list(_exchanges(context))[:-MOST_EXCHANGES])
