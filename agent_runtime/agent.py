"""An agent: a card, a typed contract, and the policy that fulfils it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from agent_runtime.cards import Card, built_in_card
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.dispatch import Context
from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.tools import Gives, Takes, Toolbox


@dataclass(frozen=True)
class Agent(Generic[Takes, Gives]):
    name: str
    accepts: str
    """The payload type of its requests."""
    takes: type[Takes]
    gives: type[Gives]
    rules: Callable[[Context, Takes], Gives]

    @property
    def payload_types(self) -> tuple[str, ...]:
        """What may be sent to it on the bus. A run starts with planning, so the planner's address takes whole runs."""
        return (self.accepts, *(["optimize"] if self.accepts == "plan" else []), "chat", "cancel")

    @cached_property
    def card(self) -> Card:
        return built_in_card(self.name)

    def answer(self, message: Envelope, toolbox: Toolbox, emit: Callable[[Envelope], None]) -> Envelope:
        """A `result` or an `error`. Events on the way go to `emit`."""
        try:
            request = self._request(message)
            return message.reply("result", self.rules(Context(self.card, message, toolbox, emit), request))
        except FusewrightError as error:
            return message.reply("error", Failure.of(error))

    def _request(self, message: Envelope) -> Takes:
        if message.payload_type != self.accepts:
            raise InputError(f"{self.name} accepts `{self.accepts}`, not `{message.payload_type}`")
        return message.read(self.takes)
