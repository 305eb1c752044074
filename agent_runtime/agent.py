"""An agent: a card, a typed contract, and the policy that fulfils it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic

from pydantic import ValidationError

from agent_runtime.cards import Card, built_in_card
from agent_runtime.contracts.base import explain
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
        try:
            return self.takes.model_validate(message.payload)
        except ValidationError as error:
            raise InputError(f"bad `{self.accepts}` payload: {explain(error)}") from None
