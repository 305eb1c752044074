"""Gets an answer from the first provider that can give one. Only a transient failure moves on to the next."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from agent_runtime.contracts.conversation import LlmUse, Refusal, Reply, Request, Usage
from agent_runtime.errors import BudgetError, ContextOverflowError, InputError, NoToolsError, ProviderError
from agent_runtime.llm import recording
from agent_runtime.llm.calling import Call
from agent_runtime.llm.meter import Meter
from agent_runtime.llm.prices import free, pricing_of
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import Client, OnText, connect
from agent_runtime.llm.retries import Retries
from agent_runtime.llm.settings import VENDORS, LlmSettings
from agent_runtime.llm.sizing import Sizer, is_crowded_out
from agent_runtime.llm.truncation import ADVICE, TruncationCheck
from agent_runtime.text import without_passwords

_ERRORS: dict[str, type[ProviderError]] = {"context overflow": ContextOverflowError, "no tools": NoToolsError}


@dataclass
class Route:
    """One LLM at one provider, and what a conversation has learned about it."""

    name: str
    llm: str
    client: Client
    sizer: Sizer
    truncation: TruncationCheck | None


@dataclass
class ProviderFallback:
    settings: LlmSettings
    meter: Meter = field(default_factory=Meter)
    report: Callable[[LlmUse], None] = lambda _: None
    on_text: OnText = lambda _: None
    """It is also called with empty text while waiting, so that it can cancel the call."""
    clients: dict[str, Client] = field(default_factory=dict)
    routes: dict[tuple[str, str], Route] = field(default_factory=dict)
    """Maps a provider's name and a level to its route. The calls of one conversation share this."""
    trace: Callable[[LlmUse, Request, Reply | None], None] = lambda *_: None
    """Unlike `report`, it also gets what was sent, and the reply if there was one."""
    _billed_tries: int = 0

    def complete(self, request: Request) -> Reply:
        """Raises `ProviderError` or `BudgetError`. A refusal, or an answer that ran out of room, is a `Reply`."""
        if self.settings.replay:
            return self._replayed(self.settings.replay, request)
        retries, causes = Retries(self.settings.ladder), dict[str, str]()
        while name := retries.next(self.meter.left_s, lambda: self.on_text("")):
            billed_before = self._billed_tries
            try:
                return self._answer(name, request)
            except CallError as error:
                causes[name] = f"{name}: {self.redacted(str(error))}"
                if self.meter.left_s <= 0:
                    raise BudgetError(f"the time budget ran out during step {request.step}") from None
                if error.kind == "context overflow" and self.settings.providers[name].is_self_hosted(name):
                    causes[name] += f". {ADVICE}"
                if not error.is_transient:
                    raise _ERRORS.get(error.kind, ProviderError)(causes[name]) from None
                retries.failed(name, error, self._billed_tries > billed_before)
        told = [f"{cause} ({retries.outcome(name)})" for name, cause in causes.items()]
        raise ProviderError("; ".join(told) or "no model is set up")

    def ask_once(self, name: str, request: Request) -> Reply:
        """Gets one reply from one provider, with no waiting and no recording. Raises `CallError` or `BudgetError`."""
        return self._accepted(self._route(name, request), request)[1]

    def _answer(self, name: str, request: Request) -> Reply:
        """Asks a second time if thinking used up the cap, provided that the effort or the cap can be changed."""
        route = self._route(name, request)
        sent, reply = self._accepted(route, request)
        can_take_back = not (request.stream and reply.text)  # A caller that asks for a stream has passed the text on.
        if is_crowded_out(sent, reply) and can_take_back and route.sizer.makes_room(request, sent):
            # The same effort is worth paying for again only with more room, whatever the budget cuts the cap to.
            least = sent.cap * 3 // 2 if route.sizer.lowered == sent.effort else 0
            sent, reply = self._accepted(route, request, least)
        if is_crowded_out(sent, reply):
            reply = reply.model_copy(update={"out_of_room": _out_of_room(route, sent)})
        if self.settings.record:
            recording.record(self.settings.record, request, reply)
        return reply

    def redacted(self, text: str) -> str:
        """Removes keys from a provider's words, since servers quote a key that they refuse, whole or by its ends."""
        for provider in self.settings.providers.values():
            with contextlib.suppress(InputError):  # A key that cannot be read was not sent.
                text = text.replace(key.get_secret_value(), "[key]") if (key := provider.key()) else text
        return re.sub(r"\bsk-[\w*.-]+", "[key]", without_passwords(text))[:1000]

    def _route(self, name: str, request: Request) -> Route:
        if (key := (name, request.level)) not in self.routes:
            provider = self.settings.providers[name]
            client = self.clients.get(name) or self.clients.setdefault(name, connect(name, provider))
            llm = provider.llm_for(request.level) or client.default_llm()
            may_truncate = provider.check_truncation and name not in VENDORS and provider.protocol != "relay"
            self.routes[key] = Route(name, llm, client, Sizer(provider), TruncationCheck() if may_truncate else None)
        return self.routes[key]

    def _accepted(self, route: Route, request: Request, least_room: int = 0) -> tuple[Request, Reply]:
        """Sends the request until it is in a form that the LLM accepts. Returns that form, and the reply."""
        if request.stream is None:
            request = request.model_copy(update={"stream": self.settings.stream})
        pricing = pricing_of(self.settings, route.name, route.llm)
        while True:
            sent = self.meter.fitted(route.sizer.sized(request), pricing, least_room)
            try:
                return sent, self._try(route, sent)
            except CallError as error:
                if not route.sizer.adapts(sent, error):
                    raise
                if route.sizer.sized(request).cap * 3 // 2 <= least_room:  # No more room than has already failed.
                    raise

    def _try(self, route: Route, request: Request) -> Reply:
        call = Call(request)
        timeout_s = min(self.settings.providers[route.name].timeout_s, max(self.meter.left_s, 0.1))

        def work(on_text: OnText) -> Reply:
            return route.client.complete(request, route.llm, timeout_s, on_text)

        try:
            reply = call.run(work, self.meter, self.on_text)
        except CallError as error:
            if not error.refusal:
                self._settle(route, call, call.used(error), self.redacted(str(error)))
                raise
            reply = Reply(stop="refusal", refusal=error.refusal, usage=call.used(error))
        except BaseException:
            self._settle(route, call, call.used(None), "abandoned")
            raise
        if reply.refusal:
            refusal = Refusal(category=reply.refusal.category, explanation=self.redacted(reply.refusal.explanation))
            reply = reply.model_copy(update={"refusal": refusal})
        elif route.truncation and (evidence := route.truncation.evidence(request, reply)):
            truncated = CallError("context too small", f"{evidence}. {ADVICE}")
            self._settle(route, call, reply.usage or Usage(), str(truncated))
            raise truncated
        self._settle(route, call, reply.usage or Usage(), reply)
        return reply.model_copy(update={"provider": route.name, "model": route.llm})

    def _settle(self, route: Route, call: Call, usage: Usage, ending: Reply | str) -> None:
        """Charges and reports a try, which ended in a reply or in an error's text."""
        pricing = pricing_of(self.settings, route.name, route.llm)
        self._billed_tries += bool(usage.total_tokens)
        use = LlmUse(
            step=call.request.step,
            provider=route.name,
            model=route.llm,
            duration_s=call.took_s,
            usage=usage,
            cost_usd=pricing(usage) if pricing else None,
            effort=call.request.effort,
            max_output_tokens=call.request.cap,
        )
        how = {"error": ending} if isinstance(ending, str) else {"stop": ending.stop, "refusal": ending.refusal}
        self._charge(use.model_copy(update=how), call.request, None if isinstance(ending, str) else ending)

    def _replayed(self, folder: str, request: Request) -> Reply:
        """A replay costs nothing, but the budget is charged what the recorded call cost, so that the caps hold."""
        try:
            reply = recording.replay(folder, request)
        except ProviderError:
            self.meter.fitted(request, free)  # If the budget is spent, that is why the recording ends here.
            raise
        used, pricing = reply.usage or Usage(), pricing_of(self.settings, reply.provider, reply.model)
        self.meter.fitted(request.with_cap(used.output_tokens), free, used.output_tokens)
        usd = pricing(used) if pricing else None
        if usd and self.meter.left.usd is not None and usd > self.meter.left.usd:
            raise BudgetError(f"the money budget has too little left for step {request.step}, which cost ${usd:.4f}")
        use = LlmUse(step=request.step, provider="replay", model=reply.model, duration_s=0, usage=used, cost_usd=0)
        use = use.model_copy(update={"recorded_usd": usd, "stop": reply.stop, "refusal": reply.refusal})
        self._charge(use, request, reply)
        return reply

    def _charge(self, use: LlmUse, request: Request, reply: Reply | None) -> None:
        self.trace(use, request, reply)
        self.meter.charge(use)
        self.report(use)


def _out_of_room(route: Route, sent: Request) -> str:
    effort = f" at {sent.effort} effort" if sent.effort else ""
    return (
        f"{route.llm} spent its cap of {sent.cap:,} tokens on thinking{effort}, and did not finish its reply. Raise "
        f"the budget or `providers.{route.name}.max_output_tokens`, or lower `providers.{route.name}.effort`"
    )
