"""Chooses a call's effort and its cap. Thinking counts against the cap, so the cap is the text's room plus its own."""

from dataclasses import dataclass, field

from agent_runtime.contracts.conversation import Effort, Level, Message, Reply, Request
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.settings import ADVISED_ROOM, Provider

EFFORTS: dict[Level, Effort] = {"complex": "high", "standard": "medium", "fast": "low"}
FEWEST_OUTPUT_TOKENS, MOST_OUTPUT_TOKENS = 256, 128_000
_THINKING: dict[Effort | None, tuple[int, int]] = {
    None: (32_000, 0),  # Many open LLMs think without being asked to.
    "none": (0, 0),
    "minimal": (ADVISED_ROOM, 500),
    "low": (ADVISED_ROOM, 2000),
    "medium": (32_000, 8000),
    "high": (48_000, 16_000),
    "xhigh": (64_000, 32_000),
    "max": (96_000, 48_000),
}
"""For each effort, the tokens that thinking is usually given, and the fewest with which that effort is asked for."""
_LOWER: dict[Effort | None, Effort] = {"max": "high", "xhigh": "high", "high": "medium", "medium": "low"}


def least_room(request: Request, effort: Effort | None) -> int:
    """Returns the smallest cap that is worth paying for. Callers ask for several times the text that they expect."""
    text = request.max_output_tokens // 4 if request.thinking_tokens or effort else 0
    return min(max(text, FEWEST_OUTPUT_TOKENS) + _THINKING[effort][1], request.cap)


def squeezed(request: Request, room: int) -> Request:
    """Returns the request with its cap cut to `room`, and its effort lowered until it suits that, or is the lowest."""
    effort = request.effort
    while effort in _LOWER and least_room(request, effort) > room:
        effort = _LOWER[effort]
    return request.with_cap(min(request.cap, room)).model_copy(update={"effort": effort})


def is_crowded_out(request: Request, reply: Reply) -> bool:
    """Returns whether the reply was cut off because of its thinking, rather than because its text ran on."""
    is_blank = not (reply.text.strip() or reply.tool_calls)
    has_thought = bool(reply.reasoning or reply.native) and reply.thinking_tokens > request.cap / 2
    return reply.stop == "length" and (is_blank or has_thought)


@dataclass
class Sizer:
    """Fits the calls of one conversation to one LLM. It learns that LLM's limits from the requests that it rejects."""

    provider: Provider
    limit: int | None = None
    takes_effort: bool = True
    streams: bool = True
    lowered: Effort | None = None
    """The effort to use, once a reply has spent its whole cap on thinking."""
    thinking_tokens: int = 0
    """The room that thinking needs, as far as such a reply has shown."""
    stale: list[Message] = field(default_factory=list)
    """The turns whose signed thinking the provider no longer accepts."""

    def sized(self, request: Request) -> Request:
        if self.provider.protocol == "relay":
            return request.with_cap(min(request.cap, self.provider.max_output_tokens or request.cap))
        chosen = self.provider.effort.get(request.level)
        # Servers for Chat Completions differ in what they make of an effort, so they get none unless it is set.
        usual = EFFORTS[request.level] if self.takes_effort and self.provider.protocol != "chat" else None
        effort = self.lowered or chosen or usual
        messages = tuple(m.without_thinking() if m in self.stale else m for m in request.messages)
        update = {"effort": effort, "messages": messages, "stream": request.stream and self.streams}
        thinking = max(_THINKING[effort][0], self.thinking_tokens)
        roomy = request.model_copy(update=update | {"thinking_tokens": thinking})
        cap = self.provider.max_output_tokens or min(roomy.cap, MOST_OUTPUT_TOKENS)
        cap = min(cap, self.limit or cap)
        return (roomy if chosen else squeezed(roomy, cap)).with_cap(cap)

    def adapts(self, sent: Request, error: CallError) -> bool:
        """Returns whether the request is worth sending again, now that it will be sized differently."""
        if error.rejects == "cap":
            stated = error.most_tokens if error.most_tokens and error.most_tokens < sent.cap else None
            if not stated and sent.cap // 2 < least_room(sent, None):
                return False
            self.limit = stated or sent.cap // 2
        elif error.rejects == "effort" and sent.effort and sent.level not in self.provider.effort:
            self.takes_effort, self.lowered = False, None
        elif error.rejects == "stream" and sent.stream:
            self.streams = False
        elif error.rejects == "thinking" and (signed := [message for message in sent.messages if message.native]):
            self.stale += signed
        else:
            return False
        return True

    def makes_room(self, request: Request, sent: Request) -> bool:
        """Lowers the effort and doubles the thinking's room. Returns whether either has changed what would be sent."""
        self.lowered, self.thinking_tokens = _LOWER.get(sent.effort, sent.effort), 2 * sent.cap
        again = self.sized(request)
        return again.effort != sent.effort or again.cap > sent.cap
