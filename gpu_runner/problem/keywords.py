"""Carries a call's keyword arguments in its list of inputs, which is all that the gates pass around."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

KEY = "__keywords__"
"""A last input that is a dictionary with this one key holds the keyword arguments."""


def as_inputs(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [*args, {KEY: dict(kwargs)}] if kwargs else list(args)


def split(inputs: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    if inputs and isinstance(last := inputs[-1], dict) and KEY in last:
        return inputs[:-1], last[KEY]
    return inputs, {}


def called(function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    args, kwargs = split(inputs)
    return function(*args, **kwargs)


class TakesKeywords:
    """A mixin with which `module(*inputs)` passes the keyword arguments by name."""

    def __call__(self, *inputs: Any) -> Any:
        args, kwargs = split(inputs)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]
