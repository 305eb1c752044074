"""Makes a tool of a typed function: its signature gives the schema, and its docstring the description."""

import functools
import inspect
import logging
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, cast, get_args, get_type_hints, overload

from pydantic import ConfigDict, Field, PydanticUserError, create_model
from pydantic_core import to_jsonable_python

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.card import Effect
from agent_runtime.core.context import Context, Facade
from agent_runtime.core.tool import Returned, Tool
from agent_runtime.core.waiting import awaited
from agent_runtime.errors import FusewrightError, InputError, ToolError

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = "__fusewright_tool__"
log = logging.getLogger(__name__)


class Arguments(Contract):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    effect: Effect = "write",
    approval: bool | None = None,
    repeatable: bool = False,
) -> Callable[[Function], Function]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    effect: Effect = "write",
    approval: bool | None = None,
    repeatable: bool = False,
) -> Any:
    """Marks a typed function, sync or async, as a tool. It stays an ordinary function.

    `effect` is `read`, `write` or `external`. With `approval`, each call waits for a yes; by default, only an
    `external` tool's calls do. A call that a crash interrupted is made again only if it reads, or is `repeatable`.
    A parameter annotated `Context` gets the context.
    """
    if effect not in get_args(Effect):
        raise InputError(f"effect: {effect!r} is not one of {', '.join(get_args(Effect))}")
    if function is not None and not callable(function):
        raise InputError("`tool` takes its options by name, as in @tool(name=...)")
    options = {
        "name": name,
        "description": description,
        "effect": effect,
        "approval": approval,
        "repeatable": repeatable,
    }

    def marked(given: Function) -> Function:
        markable = given if hasattr(given, "__dict__") and not inspect.ismethod(given) else functools.partial(given)
        setattr(markable, _OPTIONS, options)
        return cast(Function, markable)

    return marked(function) if function else marked


def tool_of(function: Callable[..., Any], **changes: Any) -> Tool[Any, Returned]:
    import docstring_parser  # Late, since a program that defines no tool has no use for it.

    layers = _layers(function)
    options = next((getattr(layer, _OPTIONS) for layer in layers if hasattr(layer, _OPTIONS)), {}) | changes
    name = options.get("name") or next((layer.__name__ for layer in layers if hasattr(layer, "__name__")), "")
    file = getattr(getattr(inspect.unwrap(layers[-1]), "__code__", None), "co_filename", "")
    where = f"{file}: tool `{name}`" if file else f"tool `{name}`"
    if not callable(function) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
        raise InputError(f"{where}: a tool is a function with a name of up to 64 letters, digits and _")
    if inspect.isasyncgenfunction(function):
        raise InputError(f"{where}: it must return its result, not yield it")
    told = docstring_parser.parse(inspect.getdoc(layers[-1]) or "")
    try:
        takes, contexts = _signature(name, function, {p.arg_name: p.description for p in told.params})
        takes.model_json_schema()
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise InputError(f"{where}: {str(error).splitlines()[0].partition('. ')[0]}") from None

    def run(context: Context, arguments: Contract) -> Returned:
        given = {str(field.alias): getattr(arguments, key) for key, field in takes.model_fields.items()}
        facades = {key: kind(context) for key, kind in contexts.items() if kind is not Context}
        try:
            value = function(**given | dict.fromkeys(contexts, context) | facades)
            if inspect.isawaitable(value):
                value = awaited(value, context.heartbeat, context.dependencies.loop)
            for facade in facades.values():
                facade._check_awaited()
            return Returned(value=as_json(value))
        except FusewrightError:
            raise
        except (Exception, SystemExit) as error:
            log.info("`%s` failed", name, exc_info=True)
            raise ToolError(f"`{name}` failed: {as_json(f'{type(error).__name__}: {error}'[:2000])}") from error

    return Tool(
        name,
        options.get("effect", "write"),
        takes,
        Returned,
        options.get("description") or " ".join((told.description or "").split()),
        run,
        needs_approval=options.get("approval"),
        repeatable=options.get("repeatable", False),
        file=file,
    )


def _layers(function: Callable[..., Any]) -> list[Any]:
    return [function, *(_layers(function.func) if isinstance(function, functools.partial) else ())]


def _signature(
    name: str, function: Callable[..., Any], described: dict[str, str | None]
) -> tuple[type[Contract], dict[str, Any]]:
    """Returns a pydantic class for the function's arguments, and the parameters that take a context."""
    *partials, inner = _layers(function)
    # What a partial has fixed is not the LLM's to change.
    fixed = {key for layer in partials for key in layer.keywords}
    parameters = {key: found for key, found in inspect.signature(function).parameters.items() if key not in fixed}
    # Not the result's type, which may be imported only for type checking.
    annotations = {key: found.annotation for key, found in parameters.items() if found.annotation is not found.empty}
    names = getattr(inspect.unwrap(inner), "__globals__", None) or vars(inspect.getmodule(inner) or object)
    hints = get_type_hints(SimpleNamespace(__annotations__=annotations), dict(names), include_extras=True)
    fields: dict[str, Any] = {}
    contexts = {}
    for key, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"`{parameter}` cannot be given by name")
        if key not in hints:
            raise TypeError(f"`{key}` has no type annotation")
        kind = hints[key]
        if wanted := [k for k in (kind, *get_args(kind)) if isinstance(k, type) and issubclass(k, Context | Facade)]:
            contexts[key] = wanted[0]
            continue
        # Under an alias, since a parameter may be called `json` or `schema`, which a pydantic field may not.
        about: dict[str, Any] = {"description": described[key]} if described.get(key) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"given_{key}"] = (Annotated[kind, Field(alias=key, **about)], default)
    return create_model(name, __base__=Arguments, **fields), contexts


def as_json(value: Any) -> Any:
    """Converts a value to JSON data, or else to its text. A lone surrogate, as in a file's name, is replaced."""
    if isinstance(value, str | bytes):
        return (value.encode(errors="replace") if isinstance(value, str) else value).decode(errors="replace")
    if isinstance(value, dict):
        return {as_json(str(key)): as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    return to_jsonable_python(
        value.tolist() if hasattr(value, "tolist") else value, fallback=str, inf_nan_mode="strings"
    )
