"""Notices from the usage figures that a server has cut a prompt to fit its context, as Ollama does without an error."""

import re
from dataclasses import dataclass

from agent_runtime.contracts.conversation import Reply, Request

ADVICE = (
    "Raise the server's context length. For Ollama, start it with OLLAMA_CONTEXT_LENGTH=64000, and check with "
    "`ollama ps`; for llama.cpp, pass `-c 64000`"
)
FEWEST_COUNTED = 1024
"""No context is this small. A lower count comes from a server that leaves out what it had cached."""
_PIECE = re.compile(r"[^\w\s]?[^\W\d_]+|\d{1,3}|[^\w\s]+")
"""Tokenizers split text into such pieces before they merge bytes, so each piece takes at least about one token."""


def fewest_tokens(request: Request) -> int:
    """Returns a low estimate of the prompt. It leaves out the tools, which each chat template prints in its own way."""
    text = "\n".join([request.system, *(message.text for message in request.messages)])
    return int(0.9 * min(len(_PIECE.findall(text)), len(text) / 4))


@dataclass
class TruncationCheck:
    """Watches the calls of one conversation with one LLM."""

    _last: Request | None = None
    _last_counted: int = 0

    def evidence(self, request: Request, reply: Reply) -> str | None:
        """Returns what shows that the context was too small for this call, if anything does."""
        if not (usage := reply.usage) or usage.estimated:
            return None
        counted, before, is_continued = usage.prompt_tokens, self._last_counted, self._continues(request)
        self._last, self._last_counted = request, counted
        about = request.estimated_tokens * 3 // 4
        # Ollama cuts a prompt to the context's length, or to half of it and two tokens more.
        is_round = any(size.bit_count() == 1 for size in (counted - 2, counted, counted + 1))
        if counted >= FEWEST_COUNTED and (counted < fewest_tokens(request) or (is_round and counted < about)):
            return f"the server read only {counted:,} tokens of a prompt of about {about:,}"
        if is_continued and FEWEST_COUNTED <= counted < before:
            return f"the conversation grew, and the server read less of it: {counted:,} tokens after {before:,}"
        is_full = usage.total_tokens > FEWEST_COUNTED and (usage.total_tokens + 4) % 512 <= 8
        if reply.stop == "length" and usage.output_tokens < 0.9 * request.cap and is_full:
            return f"the server stopped the reply when its context of {usage.total_tokens:,} tokens was full"
        return None

    def _continues(self, request: Request) -> bool:
        last = self._last
        if not last or (last.system, last.tools) != (request.system, request.tools):
            return False
        return request.messages[: len(last.messages)] == last.messages
