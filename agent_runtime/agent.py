"""An agent: a card, a rules policy that needs no model, and the typed tasks of its model policy."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

from agent_runtime.cards import built_in_card
from agent_runtime.context import Context
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.contracts.tasks import Answer
from agent_runtime.errors import BudgetError, FusewrightError, InputError
from agent_runtime.replies import BadReplyError
from agent_runtime.site import Site
from agent_runtime.tools import Gives, Takes, Toolbox

if TYPE_CHECKING:
    from agent_runtime.llm.settings import ModelSettings


@dataclass(frozen=True)
class Duty(Generic[Takes, Gives]):
    """One payload type that an agent answers."""

    name: str
    takes: type[Takes]
    gives: type[Gives]
    work: Callable[[Context, Takes], Gives]

    @property
    def consults(self) -> bool:
        return issubclass(self.gives, Answer)

    def do(self, context: Context) -> Gives:
        """A bad reply or a spent budget is a result: the search goes on from it, and resuming does not repeat it."""
        try:
            return self.work(context, context.message.read(self.takes))
        except (BadReplyError, BudgetError) as error:
            if not self.consults:
                raise
            return self.gives.model_validate({"fault": str(error), "out_of_budget": isinstance(error, BudgetError)})


@dataclass(frozen=True)
class Agent(Generic[Takes, Gives]):
    name: str
    accepts: str
    """The payload type of its requests."""
    takes: type[Takes]
    gives: type[Gives]
    rules: Callable[[Context, Takes], Gives]
    duties: tuple[Duty[Any, Any], ...] = ()
    """Its model policy."""
    given_card: Card | None = None
    """With none, it is the one of that name among the prompts."""

    @property
    def payload_types(self) -> tuple[str, ...]:
        """What may be sent to it on the bus. A run starts with planning, so the planner's address takes whole runs."""
        return tuple(dict.fromkeys((self.accepts, *["optimize"] * (self.accepts == "plan"), "chat", "cancel")))

    @property
    def main(self) -> Duty[Takes, Gives]:
        return Duty(self.accepts, self.takes, self.gives, self.rules)

    @cached_property
    def card(self) -> Card:
        return self.given_card or built_in_card(self.name)

    def introduction(self, name: str, has_model: bool) -> str:
        if self.accepts == "chat":
            return f"I am {name}, a {self.name}. {self.card.description} I accept `chat` and `cancel`."
        fields = ", ".join(self.takes.model_json_schema()["required"])
        return (
            f"I am {name}, a {self.name}. {self.card.description} "
            f"{'Ask me something.' if has_model else 'I have no model, so I cannot converse.'} "
            f"I accept {', '.join(f'`{kind}`' for kind in self.payload_types)}; `{self.accepts}` needs {fields}."
        )

    def answer(
        self,
        message: Envelope,
        toolbox: Toolbox,
        emit: Callable[[Envelope], None],
        models: "ModelSettings | None" = None,
        pulse: Callable[[], None] = lambda: None,
        site: Site | None = None,
    ) -> Envelope:
        """A `result` or an `error`. Events on the way go to `emit`."""
        try:
            if not (duty := next((d for d in (self.main, *self.duties) if d.name == message.payload_type), None)):
                raise InputError(f"{self.name} accepts `{self.accepts}`, not `{message.payload_type}`")
            context = Context(self.card, message, toolbox, emit, models, pulse, site or Site())
            return message.reply("result", duty.do(context))
        except FusewrightError as error:
            return message.reply("error", Failure.of(error))
