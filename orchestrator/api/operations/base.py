"""An operation is defined once, as a typed function. HTTP, the client, the CLI and MCP are all made from it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model

from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.base import Contract, explain
from agent_runtime.errors import InputError
from orchestrator.api.history import History, StackHistory

Item = TypeVar("Item")
Result = TypeVar("Result")
Access = Literal["read", "write", "run"]
"""`write` changes the stack; `run` can also execute submitted code or spend money."""
BODY, KEY, WAIT, TENANT = "body", "idempotency_key", "wait_s", "team"
"""Parameters that each surface treats in its own way."""

Offset = Annotated[int, Field(ge=0, le=10**9)]
Limit = Annotated[int, Field(ge=1, le=1000)]
Wait = Annotated[float, Field(ge=0, le=60, description="Seconds to wait for the result.")]
Key = Annotated[str | None, Field(max_length=2000, description="Sending the same key again does not repeat the work.")]
Tenant = Annotated[str | None, Field(max_length=200, description="Whose work it is. Teams take turns on the runners.")]


class Page(Contract, Generic[Item]):
    items: list[Item]
    total: int

    @classmethod
    def of(cls, everything: list[Item], offset: int, limit: int) -> "Page[Item]":
        return cls(items=everything[offset : offset + limit], total=len(everything))


class Pending(Contract):
    """A message that has been accepted, and has no result yet."""

    id: str


class File(Contract):
    name: str
    text: str


@dataclass(frozen=True)
class Operation(Generic[Result]):
    method: str
    path: str
    access: Access
    function: Callable[..., Result]
    """It takes a `Producer` or a `History`, then the arguments. If it returns `Pending`, the caller waits."""
    status: int = 200

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        hints = get_type_hints(self.function, include_extras=True)
        _, *own = inspect.signature(self.function).parameters.values()
        return {parameter.name: parameter.replace(annotation=hints[parameter.name]) for parameter in own}

    @cached_property
    def reads_history(self) -> bool:
        """Whether it needs only stored runs, and so also works with no stack."""
        return History in get_type_hints(self.function).values()

    def on_stack(self, producer: Producer, /, **arguments: Any) -> Result:
        return self.function(StackHistory(producer) if self.reads_history else producer, **arguments)

    @cached_property
    def returns(self) -> Any:
        return get_type_hints(self.function)["return"]

    @cached_property
    def gives(self) -> TypeAdapter[Result]:
        return TypeAdapter(self.returns)

    @property
    def body(self) -> type[BaseModel] | None:
        return self.parameters[BODY].annotation if BODY in self.parameters else None

    @cached_property
    def takes(self) -> type[BaseModel]:
        """The schema of all its arguments, with the body's fields among them, as the client, CLI and MCP see it."""
        fields: dict[str, Any] = {}
        for name, p in self.parameters.items():
            if name == BODY:
                fields |= {key: (field.annotation, field) for key, field in p.annotation.model_fields.items()}
            else:
                fields[name] = (p.annotation, ... if p.default is p.empty else p.default)
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    @cached_property
    def _named(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            n: (f.annotation, f) for n, f in self.takes.model_fields.items() if n in self.parameters
        }
        return create_model(self.name, **fields)

    def split(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Returns the named parameters and the body. Their values are checked where the operation runs."""
        known = self.takes.model_fields
        if unknown := [name for name in arguments if name not in known]:
            raise InputError(f"{self.name} has no `{unknown[0]}`; it takes {', '.join(known) or 'nothing'}")
        if missing := [name for name, field in known.items() if field.is_required() and arguments.get(name) is None]:
            raise InputError(f"{self.name} needs `{missing[0]}`")
        given = {name: value for name, value in arguments.items() if value is not None}
        named = {name: value for name, value in given.items() if name in self.parameters}
        return named, {name: value for name, value in given.items() if name not in named} if self.body else None

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the arguments, and returns them as `function` takes them."""
        named, body = self.split(arguments)
        try:
            checked = self._named.model_validate(named).model_dump(exclude_unset=True)
            return checked | ({BODY: self.body.model_validate(body)} if self.body else {})
        except ValidationError as error:
            raise InputError(f"{self.name}: {explain(error)}") from None


def operation(
    method: str, path: str, access: Access, status: int = 200
) -> Callable[[Callable[..., Result]], Operation[Result]]:
    return lambda function: Operation(method, f"/api{path}", access, function, status)
