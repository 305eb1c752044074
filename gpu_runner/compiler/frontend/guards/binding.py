"""Binds a call's inputs to the parameters of `forward`, and prints those parameters for a kernel to declare.

A kernel has the signature of `forward`, so Python itself binds each call, however its arguments are passed.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from agent_runtime.contracts.graph import Signature
from gpu_runner.compiler.frontend.guards.assumptions import literal, scalar_assumptions
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.keywords import split

_STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
_ANY = inspect.Signature([Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)])


def local_name(name: str) -> str:
    """Returns a parameter's name inside a kernel, where it must hide nothing that the kernel uses."""
    return name if Names.is_safe_in_python(name) else f"given_{name}"


class Binding:
    def __init__(self, forward: Callable[..., Any], inputs: Sequence[Any], holders: Mapping[str, Any]) -> None:
        """`holders` are the callables that may hold the defaults, each under the expression that finds it."""
        args, kwargs = split(inputs)
        try:
            self._signature = inspect.signature(forward)
            self._bound = self._signature.bind(*args, **kwargs)
            self._found = {
                p.name: _place_of_default(p.default, holders)
                for p in self._signature.parameters.values()
                if p.default is not p.empty and literal(p.default) is None
            }
            """Where a kernel finds each default that cannot be printed. It declares `...` for those."""
        except (TypeError, ValueError, LookupError):  # A decorator may take other arguments than it says.
            self._signature, self._bound, self._found = _ANY, _ANY.bind(*args, **kwargs), {}
        self._parameters = list(self._signature.parameters.values())

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(local_name(p.name) for p in self._parameters)

    @property
    def arguments(self) -> dict[str, Any]:
        """The values that the call gives, in the order of its inputs."""
        return {local_name(name): value for name, value in self._bound.arguments.items()}

    def call(self, forward: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
        """Makes the same call with the values that `scope` has."""
        bound = self._signature.bind_partial()
        bound.arguments.update({name: scope[local_name(name)] for name in self._bound.arguments})
        return forward(*bound.args, **bound.kwargs)

    def on_omitted(self) -> Iterator[str]:
        """Guards the parameters that the call leaves out. Each may be left out, or be given its default."""
        for p in self._omitted:
            name = local_name(p.name)
            if p.kind in _STARS:
                yield f"not {name}"
            elif p.name in self._found:
                yield f"({name} is ... or {name} is {self._found[p.name]})"
            else:
                yield from scalar_assumptions({name: p.default})

    def printed(self) -> Signature | None:
        """Returns None if the names of the parameters say it all."""
        is_renamed = self.names != tuple(self._signature.parameters)
        if not is_renamed and all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in self._parameters):
            return None
        defaults = {p.name: literal(p.default) or "..." for p in self._parameters if p.default is not p.empty}
        own = (p.replace(annotation=p.empty, default=_Text.of(defaults.get(p.name))) for p in self._parameters)
        declared, unpacking = str(inspect.Signature(list(own)))[1:-1], ""
        if is_renamed:
            values = ", ".join(self._signature.parameters)
            unpacking = f"{', '.join(self.names)} = (lambda {declared}: ({values}))(*args, **kwargs)"
        return Signature(
            declared="*args, **kwargs" if is_renamed else declared,
            unpacking=unpacking,
            passed=", ".join(self._prefix(p, by_name=False) + self._value(p) for p in self._parameters),
            given=tuple(
                (self._prefix(p, by_name=p.name in self._bound.kwargs), local_name(p.name))
                for p in self._parameters
                if p not in self._omitted
            ),
        )

    @property
    def _omitted(self) -> list[Parameter]:
        return [p for p in self._parameters if p.name not in self._bound.arguments]

    def _prefix(self, p: Parameter, by_name: bool) -> str:
        return _STARS.get(p.kind, f"{p.name}=" if by_name or p.kind is p.KEYWORD_ONLY else "")  # type: ignore[call-overload,no-any-return]

    def _value(self, p: Parameter) -> str:
        name = local_name(p.name)
        return f"({self._found[p.name]} if {name} is ... else {name})" if p.name in self._found else name


class _Text(str):
    """A default that a signature prints as it stands."""

    @classmethod
    def of(cls, text: str | None) -> Any:
        return Parameter.empty if text is None else cls(text)

    def __repr__(self) -> str:
        return str(self)


def _place_of_default(default: Any, holders: Mapping[str, Any]) -> str:
    """Returns an expression for a default. Raises `LookupError` if none of the holders has it."""
    for path, holder in holders.items():
        for table in ("__defaults__", "__kwdefaults__", "keywords"):
            held = getattr(holder, table, None) or ()
            for key, value in held.items() if isinstance(held, dict) else enumerate(held):
                if value is default:
                    return f"{path}.{table}[{key!r}]"
        for inner in ("__wrapped__", "func"):
            with contextlib.suppress(AttributeError, LookupError):
                return _place_of_default(default, {f"{path}.{inner}": getattr(holder, inner)})
    raise LookupError(default)
