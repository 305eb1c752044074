"""The interface of a lowering: the call that it is given, and the table that it is registered in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_runner.compiler.ir.index import ONE
from gpu_runner.compiler.ir.lazy import Lazy, Shape, UnsupportedError, reshape
from gpu_runner.compiler.lowering.reduce import Reducer


@dataclass(frozen=True)
class Call:
    args: dict[str, Any]
    """The arguments by their names in the schema. Tensors are `Lazy`, and dynamic sizes are `Index`."""
    shape: Shape
    dtype: str
    """Shape and dtype of the first result."""
    reducer: Reducer
    device: str
    is_observed: bool
    """Whether a comparison, a cast or the like depends on the result, which must then round as eager's does."""
    checks: list[Lazy]
    """The graph's bounds checks so far, to which a lowering may add."""

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)

    @property
    def x(self) -> Lazy:
        """The first argument."""
        first: Lazy = next(iter(self.args.values()))
        return first

    def at_least_1d(self) -> "Call":
        """Gives each 0-d tensor an axis, as the operators that index along one do."""
        scalars = {name: arg for name, arg in self.args.items() if isinstance(arg, Lazy) and not arg.shape}
        args = self.args | {name: reshape(arg, [ONE]) for name, arg in scalars.items()}
        return replace(self, args=args, shape=self.shape or (ONE,))

    def dim(self, name: str = "dim") -> int:
        return int(self[name]) % max(len(self.x.shape), 1)

    def dims(self) -> list[int]:
        """Returns the reduced dimensions. A `dim` of None or an empty list means all of them."""
        rank, given = len(self.x.shape), self["dim"]
        listed = [given] if isinstance(given, int) else given or range(rank)
        return sorted(d % rank for d in listed) if rank else []


Lowering = Callable[[Call], Lazy | Sequence[Lazy]]
"""A lowering's results are reshaped to what the graph expects. It may leave out trailing ones."""


class Table(dict[str, Lowering]):
    def register(self, *names: str) -> Callable[[Lowering], Lowering]:
        def add(lowering: Lowering) -> Lowering:
            self.update(dict.fromkeys(names, lowering))
            return lowering

        return add


def per_axis(setting: Sequence[int], rank: int) -> list[int]:
    """Expands a setting such as `stride`, which may give one number for all the axes."""
    return list(setting) * rank if len(setting) == 1 else list(setting)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)
