"""Gets an answer from the first provider that can give one. Only a transient failure moves on to the next."""

import contextlib
import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from agent_runtime.contracts.conversation import LlmUse, Reply, Request, Usage, estimated_tokens
from agent_runtime.errors import BudgetError, ContextOverflowError, InputError, NoToolsError, ProviderError
from agent_runtime.llm import recording
from agent_runtime.llm.meter import Meter
from agent_runtime.llm.prices import free, pricing_of
from agent_runtime.llm.providers.failures import TRANSIENT, CallError
from agent_runtime.llm.providers.provider import Client, OnText, connect
from agent_runtime.llm.settings import LlmSettings
from agent_runtime.text import without_passwords

TRIES = 3
FIRST_WAIT_S, LONGEST_WAIT_S = 1.0, 30.0
_ERRORS: dict[str, type[ProviderError]] = {"context overflow": ContextOverflowError, "no tools": NoToolsError}


@dataclass
class ProviderFallback:
    settings: LlmSettings
    meter: Meter = field(default_factory=Meter)
    report: Callable[[LlmUse], None] = lambda _: None
    on_text: OnText = lambda _: None
    """It is also called with empty text while waiting, so that it can cancel the call."""
    _clients: dict[str, Client] = field(default_factory=dict)

    def complete(self, request: Request) -> Reply:
        """Raises `ProviderError` or `BudgetError`. A refusal, or an answer that ran out of room, is a `Reply`."""
        if self.settings.replay:
            reply = recording.replay(self.settings.replay, self.meter.fitted(request, free))
            used = reply.usage or Usage()
            self._settle(
                LlmUse(step=request.step, provider="replay", model=reply.model, duration_s=0, usage=used, cost_usd=0)
            )
            return reply
        if request.stream is None:
            request = request.model_copy(update={"stream": self.settings.stream})
        causes = []
        for name in self.settings.ladder:
            try:
                reply = self._persist(name, request)
            except CallError as error:
                causes.append(f"{name}: {self._redacted(error)}")
                if self.meter.left_s <= 0:
                    raise BudgetError(f"the time budget ran out during step {request.step}") from None
                if error.kind in TRANSIENT:
                    continue
                raise _ERRORS.get(error.kind, ProviderError)(causes[-1]) from None
            if self.settings.record:
                recording.record(self.settings.record, request, reply)
            return reply
        raise ProviderError("; ".join(causes) or "no model is set up")

    def _persist(self, name: str, request: Request) -> Reply:
        for done in range(TRIES - 1):
            try:
                return self._try(name, request)
            except CallError as error:
                wait_s = error.retry_after_s or FIRST_WAIT_S * 2**done * random.uniform(0.5, 1)
                if error.kind not in TRANSIENT or wait_s > min(LONGEST_WAIT_S, self.meter.left_s):
                    raise
            until = time.monotonic() + wait_s
            while (left_s := until - time.monotonic()) > 0:
                self.on_text("")
                time.sleep(min(left_s, 0.2))
        return self._try(name, request)

    def _try(self, name: str, request: Request) -> Reply:
        provider, started = self.settings.providers[name], time.monotonic()
        client = self._clients.get(name) or self._clients.setdefault(name, connect(name, provider))
        llm = provider.llm_for(request.level) or client.default_llm()
        pricing = pricing_of(self.settings, name, llm)
        most = min(request.max_output_tokens, provider.max_output_tokens or request.max_output_tokens)
        request = request.model_copy(update={"max_output_tokens": most})
        request, streamed = self.meter.fitted(request, pricing), list[str]()

        def settle(usage: Usage, error: str | None) -> None:
            cost_usd, took_s = pricing(usage) if pricing else None, round(time.monotonic() - started, 3)
            self._settle(
                LlmUse(
                    step=request.step,
                    provider=name,
                    model=llm,
                    duration_s=took_s,
                    usage=usage,
                    cost_usd=cost_usd,
                    error=error,
                )
            )

        def call(on_text: OnText) -> Reply:
            return client.complete(request, llm, min(provider.timeout_s, max(self.meter.left_s, 0.1)), on_text)

        try:
            reply = self._awaited(call, streamed)
        except CallError as error:
            settle(_broken_off(request, streamed) if error.kind == "cut off" else Usage(), self._redacted(error))
            raise
        except BaseException:
            settle(_broken_off(request, streamed), "abandoned")
            raise
        usage = reply.usage or _estimated(request, reply.model_dump_json(include={"text", "reasoning", "tool_calls"}))
        settle(usage, None)
        return _with_thoughts_apart(reply).model_copy(update={"usage": usage, "provider": name, "model": llm})

    def _awaited(self, call: Callable[[OnText], Reply], streamed: list[str]) -> Reply:
        """Runs the call on a thread, since an SDK blocks for minutes. This thread keeps time, and can be cancelled."""
        result, abandoned, passed_on = Future[Reply](), threading.Event(), 0

        def on_text(text: str) -> None:
            if abandoned.is_set():
                raise CallError("cut off", "nobody is waiting")
            if text:
                streamed.append(text)

        def work() -> None:
            try:
                result.set_result(call(on_text))
            except Exception as error:  # noqa: BLE001  It is raised again on the thread that waits.
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            while True:
                is_done, pieces = bool(wait([result], 0.1).done), streamed[passed_on:]
                passed_on += len(pieces)
                for text in pieces:
                    self.on_text(text)
                if is_done:
                    return result.result()
                if not pieces:
                    self.on_text("")
                if self.meter.left_s <= 0:
                    raise CallError("cut off", "the time budget ran out during the reply")
        finally:
            abandoned.set()

    def _settle(self, use: LlmUse) -> None:
        self.meter.charge(use)
        self.report(use)

    def _redacted(self, error: CallError) -> str:
        """Removes keys from the error, since servers quote a key that they refuse, whole or by its ends."""
        text = str(error)
        for provider in self.settings.providers.values():
            with contextlib.suppress(InputError):  # A key that cannot be read was not sent.
                text = text.replace(key.get_secret_value(), "[key]") if (key := provider.key()) else text
        return re.sub(r"\bsk-[\w*.-]+", "[key]", without_passwords(text))[:400]


def _estimated(request: Request, answer: str) -> Usage:
    return Usage(input_tokens=request.estimated_tokens, output_tokens=estimated_tokens(answer), estimated=True)


def _broken_off(request: Request, streamed: list[str]) -> Usage:
    """Estimates an interrupted call, which is still billed. Unless it was streamed, it may have used all its room."""
    usage = _estimated(request, "".join(streamed))
    return usage if request.stream else usage.model_copy(update={"output_tokens": request.max_output_tokens})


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
