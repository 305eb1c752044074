"""Detects what a call changes besides returning its result: its arguments, the model, or an earlier result."""

from collections.abc import Iterator

from torch import Tensor

from gpu_runner.problem.cases import copied
from gpu_runner.problem.memory import overlap, same_bits
from gpu_runner.problem.results import equal_or_nan
from gpu_runner.verify.tolerance import first_place


class Snapshot:
    """Copies of tensors that must stay as they are now."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.live = tensors
        self.copies = {name: copied(tensor) for name, tensor in tensors.items()}
        self._facts = {name: _facts(tensor) for name, tensor in tensors.items()}

    def changes(self, now: dict[str, Tensor] | None = None) -> Iterator[str]:
        """Describes each change. `now` gives the tensors under the same names, in case one was replaced."""
        for name, copy in self.copies.items():
            tensor = (now or self.live).get(name)
            if tensor is None or _facts(tensor) != self._facts[name]:
                yield f"the shape, strides, storage or flags of {name}"
            elif not same_bits(tensor, copy):
                yield _first_difference(name, copy, tensor)

    def only(self, names: list[str]) -> "Snapshot":
        part = Snapshot({})
        part.live, part.copies = ({name: tensors[name] for name in names} for tensors in (self.live, self.copies))
        part._facts = self._facts
        return part

    def sharing_with(self, outputs: dict[str, Tensor]) -> Iterator[str]:
        return (name for name, output in outputs.items() if any(overlap(output, t) for t in self.live.values()))


def _facts(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr(), tensor.requires_grad


def _first_difference(name: str, before: Tensor, after: Tensor) -> str:
    place = first_place(~equal_or_nan(before, after), after.shape)
    return f"{name}{list(place) or ''} from {before[place].item():.8g} to {after[place].item():.8g}"
