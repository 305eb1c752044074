"""Names and describes what a call leaves behind, in the same way for the reference and for the kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_runner.problem.backward.step import UPSTREAM, Step, named_outputs, split_request
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import overlap


def outputs_of(returned: Any) -> dict[str, Tensor]:
    """Names what a call returned. A training step's gradients follow its outputs."""
    if isinstance(returned, Step):
        return outputs_of(returned.returned) | returned.gradients
    leaves = named_outputs(returned)
    for leaf in leaves.values():
        if not isinstance(leaf, Tensor | int | float):
            raise TypeError(f"forward returned a {type(leaf).__name__}, which cannot be compared")
    return {name: leaf if isinstance(leaf, Tensor) else torch.as_tensor(leaf) for name, leaf in leaves.items()}


def mutable_state(model: torch.nn.Module, inputs: list[Any]) -> dict[str, Tensor]:
    """Returns everything that a forward pass could change in place."""
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    return state | named_inputs(inputs)


def named_inputs(inputs: list[Any]) -> dict[str, Tensor]:
    own, request = split_request(inputs)
    upstream = request["upstream_gradients"] if request else {}
    named = {f"input {k}": tensor for k, tensor in enumerate(tensors_in(own))}
    return named | {UPSTREAM + name: gradient for name, gradient in upstream.items()}


def form_of(returned: Any, as_if_plain: bool = False) -> str:
    """Describes the types and structure of a result, without shapes or values. A list passes for a tuple."""
    match returned:
        case Step():
            return form_of(returned.returned, as_if_plain)
        case Mapping():
            return "{" + ", ".join(f"{key!r}: {form_of(value, as_if_plain)}" for key, value in returned.items()) + "}"
        case list() | tuple():
            return tuple_text([form_of(value, as_if_plain) for value in returned])
        case Tensor() if type(returned) is not Tensor and not as_if_plain:
            return f"a subclass of Tensor, {type(returned).__name__}"
        case Tensor():
            oddities = {
                f"with layout {returned.layout}": returned.layout is not torch.strided,
                "that requires grad": returned.requires_grad,
                "that only inference mode may change": returned.is_inference(),
                "whose negation is pending": returned.is_neg(),
                "with methods of its own": any(hasattr(Tensor, name) for name in vars(returned)),
            }
            odd = [text for text, holds in oddities.items() if holds and not as_if_plain]
            return " ".join([f"a tensor on {returned.device.type}", *odd])
    return type(returned).__name__


def tuple_text(items: Sequence[object]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(map(str, items))})"


def sharing(outputs: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, list[str]]:
    """Returns, for each output, what else would change if the caller wrote to it."""
    shared = {}
    for name, output in outputs.items():
        shared[name] = [k for k, t in given.items() if overlap(output, t)]
        shared[name] += [k for k, t in outputs.items() if k != name and t.numel() and t.data_ptr() == output.data_ptr()]
        if any(n > 1 and not step for n, step in zip(output.shape, output.stride(), strict=True)):
            shared[name].append("its own other elements")
    return shared


def dense_order(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns the axes from the outermost in memory to the innermost, or None if the tensor has gaps or repeats."""
    if tensor.is_contiguous():
        return tuple(range(tensor.dim()))
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis]))
    return order if tensor.permute(order).is_contiguous() else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and dense_order(tensor) is not None


def equal_or_nan(a: Tensor, b: Tensor) -> Tensor:
    """Marks the elements that are equal, or NaN in both."""
    a, b = computable(a), computable(b)
    return (a == b) | (a.isnan() & b.isnan())


def as_real(tensor: Tensor) -> Tensor:
    """Views a complex tensor as pairs of reals, and leaves any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def strides_of(tensor: Tensor) -> list[int]:
    """Returns the strides that matter, which are those of the axes longer than 1."""
    return [step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
