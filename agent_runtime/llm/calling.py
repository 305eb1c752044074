"""Makes one try at a provider, and estimates what it used if the provider does not say."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from agent_runtime.contracts.conversation import Reply, Request, Usage, estimated_tokens
from agent_runtime.llm.meter import Meter
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import OnText

THINKING_TOKENS_PER_S = 200
"""Thinking is billed and not streamed, so a stream that breaks is taken to have run at this pace, which is fast."""


@dataclass
class Call:
    request: Request
    _started: float = field(default_factory=lambda: time.monotonic())
    _streamed: list[str] = field(default_factory=list)
    _events: int = 0

    @property
    def took_s(self) -> float:
        return round(time.monotonic() - self._started, 3)

    def run(self, work: Callable[[OnText], Reply], meter: Meter, on_text: OnText) -> Reply:
        """Runs the work on a thread, since an SDK blocks for minutes. This thread keeps time, and can be cancelled."""
        result, abandoned, passed_on = Future[Reply](), threading.Event(), 0

        def receive(text: str) -> None:
            if abandoned.is_set():
                raise CallError("cut off", "nobody is waiting")
            self._events += 1
            if text:
                self._streamed.append(text)

        def finish() -> None:
            try:
                result.set_result(work(receive))
            except Exception as error:  # noqa: BLE001  It is raised again on the thread that waits.
                result.set_exception(error)

        threading.Thread(target=finish, daemon=True).start()
        try:
            while True:
                is_done, pieces = bool(wait([result], 0.1).done), self._streamed[passed_on:]
                passed_on += len(pieces)
                for text in pieces:
                    on_text(text)
                if is_done:
                    return self._with_usage(_with_thoughts_apart(result.result()))
                if not pieces:
                    on_text("")
                if meter.left_s <= 0:
                    raise CallError("cut off", "the time budget ran out during the reply")
        finally:
            abandoned.set()

    def used(self, error: CallError | None) -> Usage:
        """Estimates a try that failed or was abandoned. It is billed if the LLM had begun to answer."""
        # A stream opens with up to two events of its own, before the LLM has written anything.
        has_begun = bool(self._streamed) or self._events > 2
        if error and error.kind != "cut off" and (error.kind == "no reply" or not has_begun):
            return Usage()
        thought = int(self.took_s * THINKING_TOKENS_PER_S) if self.request.thinking_tokens else 0
        written = max(estimated_tokens("".join(self._streamed)), thought) if self.request.stream else self.request.cap
        return self._estimate(min(written, self.request.cap))

    def _with_usage(self, reply: Reply) -> Reply:
        answer = reply.model_dump_json(include={"text", "reasoning", "tool_calls"})
        return reply.model_copy(update={"usage": reply.usage or self._estimate(estimated_tokens(answer))})

    def _estimate(self, output_tokens: int) -> Usage:
        return Usage(input_tokens=self.request.estimated_tokens, output_tokens=output_tokens, estimated=True)


def _with_thoughts_apart(reply: Reply) -> Reply:
    """Moves `<think>` text into `reasoning`. A chat template may open the tag, and a cut reply may not close it."""
    thoughts, closed, answer = reply.text.partition("</think>")
    is_opened = thoughts.lstrip().startswith("<think>")
    is_quoted = not is_opened and (thoughts.count("```") % 2 or "<think>" in thoughts)
    if reply.reasoning or is_quoted or not (closed or is_opened):
        return reply
    return reply.model_copy(
        update={"reasoning": thoughts.strip().removeprefix("<think>").strip(), "text": answer.strip()}
    )
