"""The planner writes a problem file from a description. A person confirms it before anything more is spent."""

from dataclasses import replace

from agent_runtime.builtin.dialogue import Dialogue, SessionChat
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Drafted
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.search import Cost, Described
from agent_runtime.core.agent import Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.chatting import budget_for
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import BadReplyError, code_defining, prose
from agent_runtime.core.tool import PREPARE
from agent_runtime.errors import InputError, NoKernelError, UndecidedError

HOW_TO_CONFIRM = "If this is what you meant, send `confirm {id}` to the planner. Nothing more is spent until you do."


def draft(context: Context, words: str, options: Problem) -> Drafted:
    """Has the LLM write a problem file. The result has no `reference` if the words describe no operator."""
    calls: list[LlmUse] = []

    def emit(event: Envelope) -> None:
        calls.extend([event.read(LlmUse)] if event.payload_type == "model" else [])
        context.emit(event)

    def read(reply: str) -> Drafted:
        if not (source := code_defining("Model", reply)):
            if not reply.strip() or "```" in reply:
                raise BadReplyError("the reply holds no python block that defines `class Model`")
            return Drafted(message=reply.strip())
        try:
            dispatch(context, PREPARE, options.model_copy(update={"source": source}))
        except (InputError, UndecidedError) as error:
            raise BadReplyError(f"the problem file cannot be used: {error}") from None
        return Drafted(reference=source, message=prose(reply))

    consultation = Consultation(replace(context, emit=emit), budget_for(words, context, "describe"))
    try:
        found = consultation.ask("describe", read, 8000, description=words)
    except BadReplyError as error:
        raise NoKernelError(f"the planner could not write the reference, in {Cost.of(calls)}: {error}") from None
    return found.model_copy(update={"described": Described(description=words, calls=tuple(calls))})


def describe(context: Context, request: Problem) -> Drafted:
    return draft(context, request.source, request)


def chat(context: Context, request: SessionChat) -> Drafted:
    dialogue = Dialogue(context, request.session)
    if not dialogue.is_open and request.message.strip(" .!").lower() in ("y", "yes", "ok", "confirm"):
        return Drafted(
            message="To go ahead with a reference that I wrote, send `confirm` and the id that came with it."
        )
    found = draft(context, dialogue.with_answer(request.message), Problem(source=""))
    dialogue.record(request.message, None if found.reference else found.message)
    if not found.reference:
        return found
    parts = (found.message, found.reference.strip(), HOW_TO_CONFIRM.format(id=context.message.id))
    return found.model_copy(update={"message": "\n\n".join(filter(None, parts))})


DESCRIBE, PLANNERS_CHAT = Handler("describe", Problem, Drafted, describe), Handler("chat", SessionChat, Drafted, chat)
