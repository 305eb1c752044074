"""An example call, as the Python API takes it."""

from typing import Any


class Call:
    """The arguments of one call, written as the call itself is: `Call(a, b, mask=m)`."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        given = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Call({', '.join(given)})"
