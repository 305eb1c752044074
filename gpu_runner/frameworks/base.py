"""What a framework provides. Its tensors cross to the gates as NumPy arrays over the same memory."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol


class Held(NamedTuple):
    """An array that a model holds."""

    access: str
    """The Python expression that yields it, from `self`."""
    array: Any
    is_learnt: bool
    replace: Callable[[Any], None]
    """Makes the model use this array's memory from now on."""


class Watch(Protocol):
    watching: bool

    def saw(self, operator: str) -> None: ...

    def watched(self, array: Any) -> Any:
        """A view that reports NumPy's arithmetic on it."""


class Framework(Protocol):
    name: str
    method: str
    """The one that computes."""
    compiler: str | None
    """The name of its second baseline."""
    imports: tuple[str, ...]
    fits: str
    """The source of a kernel's `_fits(array, dtype, shape, strides)`. Strides count elements."""

    def recognises(self, source: str, methods: Collection[str]) -> bool: ...

    def toolchain(self) -> dict[str, str]: ...

    def seed(self, number: int) -> None: ...

    def adopt(self, model: Any, in_eval: bool) -> None:
        """Raises `TypeError` if it is not one of the framework's models."""

    def held_by(self, model: Any) -> Iterator[Held]: ...

    def wrap(self, array: Any) -> Any: ...

    def unwrap(self, value: Any) -> Any:
        """The finished array; or None, if the value is not one of the framework's tensors."""

    def compiled(self, model: Any) -> Callable[..., Any]: ...

    def in_float64(self) -> contextlib.AbstractContextManager[None]:
        """Keeps a model that casts by hand from leaving float64."""

    def observe(self, watch: Watch) -> None:
        """From now on, report the framework's operators."""
