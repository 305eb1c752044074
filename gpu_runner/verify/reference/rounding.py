"""Puts rounding errors into the operators of a float64 run, to show what cancellation does to a gradient.

Moving the inputs cannot show that: a gradient that is zero for every input stays zero, and float32 does not give zero.
"""

from typing import Any

import torch
from torch import Tensor

from gpu_runner.problem.cases import PERIOD, scale_in_turn
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of, overlap
from gpu_runner.problem.operators import kind_of

SUM_ULPS, LONG_SUM = 4, 64
"""A sum of at least `LONG_SUM` terms errs by so many ulps of itself, or of its terms' root sum of squares."""
_GRADIENT_ARGUMENTS = ("grad_out", "grad_output")


def add_rounding_errors(func: Any, args: Any, kwargs: dict[str, Any], result: Any, ulp: float, backward: bool) -> None:
    """Changes an operator's results in place. `backward` says that it belongs to the backward pass."""
    if func._schema.is_mutable or kind_of(func.name()) == "move":
        return
    operands, results = [t for t in tensors_in(args) if t.layout is torch.strided], tensors_in(result)
    hidden = _hidden_errors(func, args, kwargs, results) if backward else {}
    for k, tensor in enumerate(results):
        is_plain = tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel()
        if is_plain and not any(overlap(tensor, operand) for operand in operands):
            # All the elements move the same way, so that the error does not average out in a later sum.
            step = ulp if torch.rand(()) < 0.5 else -ulp
            factors = torch.rand(PERIOD, dtype=torch.float64, device=tensor.device).add_(0.5).mul_(step).add_(1)
            scale_in_turn(memory_of(tensor), factors, memory_of(tensor))
            if k in hidden:
                tensor.add_(hidden[k].nan_to_num_(0, 0, 0), alpha=step)


def _hidden_errors(func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> dict[int, Tensor]:
    """Returns, in ulps, the errors of the results whose terms cancel inside the operator."""
    name, names = func.overloadpacket.__name__, [argument.name for argument in func._schema.arguments]
    if name == "sum" and args[0].is_floating_point() and _is_long_sum(args[0], results[0]):
        return {0: SUM_ULPS * torch.maximum(func(args[0].square(), *args[1:], **kwargs).sqrt(), results[0].abs())}
    if name == "_softmax_backward_data":  # It subtracts the upstream gradient's weighted mean.
        upstream, weights, axis = args[:3]
        return {0: SUM_ULPS * weights * (upstream * weights).sum(axis, keepdim=True)}
    if name in ("mm", "mv", "dot") and results[0].numel() < LONG_SUM <= args[0].shape[-1]:
        return {0: SUM_ULPS * func(args[0].square(), args[1].square()).sqrt()}
    place = next((k for k, argument in enumerate(names) if argument in _GRADIENT_ARGUMENTS), None)
    if place is None or not name.endswith(("norm_backward", "convolution_backward")):
        return {}
    # Under random signs nothing cancels, so each result has the size of its terms.
    upstream = args[place]
    scrambled = upstream * torch.empty_like(upstream).bernoulli_().mul_(2).sub_(1)
    sizes = tensors_in(func(*args[:place], scrambled, *args[place + 1 :], **kwargs))
    errors = {k: SUM_ULPS * size for k, size in enumerate(sizes) if _is_long_sum(upstream, size)}
    if "norm" in name and sizes and sizes[0].shape == upstream.shape:  # A norm subtracts the upstream gradient's mean.
        gain = sizes[0].nan_to_num(0, 0, 0).norm() / upstream.nan_to_num(0, 0, 0).norm()
        errors[0] = SUM_ULPS * gain * upstream
    return errors


def _is_long_sum(terms: Tensor, total: Tensor) -> bool:
    return terms.numel() >= LONG_SUM * total.numel()
