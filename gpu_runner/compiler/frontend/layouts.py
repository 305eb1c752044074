"""Records how eager lays out its outputs: which are views of other tensors, and the memory order of the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_runner.problem.results import is_dense

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


@dataclass(frozen=True)
class Layout:
    output: Tensor
    base: tuple[str | int, Tensor] | None
    """The tensor that the output is a view of: an input by its name, or another output by its position."""

    @property
    def order(self) -> tuple[int, ...]:
        """The output's axes, from the outermost in memory to the innermost."""
        output, usual = self.output, tuple(range(self.output.dim()))
        if output.layout is not torch.strided or output.is_contiguous() or 0 in output.stride():
            return usual
        if (order := _CHANNELS_LAST.get(output.dim())) and output.permute(order).is_contiguous():
            return order
        return tuple(sorted(usual, key=lambda axis: -output.stride()[axis]))

    def is_like(self, other: "Layout") -> bool:
        """Returns whether this layout would also do for `other`, which is the same output at other sizes."""
        if self.base or other.base:
            return bool(self.base and other.base and self.base[0] == other.base[0])
        return not is_dense(other.output) or other.output.permute(self.order).is_contiguous()


def layouts_of(outputs: list[Tensor], given: Mapping[str, Tensor]) -> list[Layout]:
    """Describes the `outputs` of an eager call on the `given` tensors."""
    wholes = {k: t for k, t in enumerate(outputs) if is_dense(t) and t.nbytes == t.untyped_storage().nbytes()}
    layouts = []
    for position, output in enumerate(outputs):
        inputs = [(name, tensor) for name, tensor in given.items() if _shares_storage(tensor, output)]
        bases: list[tuple[str | int, Tensor]] = [*sorted(inputs, key=lambda pair: pair[1] is not output)]
        bases += [(k, tensor) for k, tensor in wholes.items() if _shares_storage(tensor, output)]
        layouts.append(Layout(output, bases[0] if bases and bases[0][0] != position else None))
    return layouts


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout is b.layout is torch.strided and a.untyped_storage() is b.untyped_storage()
