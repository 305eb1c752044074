"""Runs a model at another precision than it was written for."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from gpu_runner.problem.cases import PERIOD, copied, scale_in_turn
from gpu_runner.problem.fp8 import is_fp8
from gpu_runner.problem.memory import memory_of

FLOAT32_ULP = 1.5 * 2.0**-24
_FACTORS = {"mm": (0, 1), "bmm": (0, 1), "convolution": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "addbmm": (1, 2)}
"""Where each operator that TF32 affects takes the tensors that it multiplies."""
_WEIGHTED = {"mm": 1, "bmm": 1, "_scaled_dot_product_flash_attention_for_cpu": 2}


def set_tf32(allowed: bool) -> None:
    """Sets TF32 for matmuls and convolutions alike. PyTorch's default has it on for convolutions alone."""
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else copied(tensor)


def nudged(tensor: Tensor) -> Tensor:
    """Returns the tensor in float64, with each element one ulp up or down."""
    if not tensor.is_floating_point():
        return copied(tensor)
    signs = torch.randint(2, (PERIOD,), dtype=torch.float64, device=tensor.device) * 2 - 1
    wide = widened(tensor)
    scale_in_turn(memory_of(wide), 1 + signs * _ulp(tensor), memory_of(wide))
    return wide


def raised(tensor: Tensor) -> Tensor:
    """Returns the tensor in float64, with every element one ulp up. A sum then moves by as much as its terms could
    round, however completely they cancel."""
    if not tensor.is_floating_point():
        return copied(tensor)
    wide = widened(tensor)
    return wide.add_(wide.abs().nan_to_num_(0, 0, 0), alpha=_ulp(tensor))


def _ulp(tensor: Tensor) -> float:
    """Returns the average relative size of an ulp. Half types count as float32, in which kernels compute with them."""
    return 2.0**-52 if tensor.dtype == torch.float64 else FLOAT32_ULP


def rounding_error(dtypes: Iterable[torch.dtype]) -> float:
    """Returns the usual relative error of one operator, in a problem that has tensors of these float types."""
    eps = max((torch.finfo(dtype).eps for dtype in dtypes if not is_fp8(dtype)), default=2.0**-23)
    return eps / 4 if eps > 2.0**-23 else 0.75 * eps


def cut_to_tf32(tensor: Tensor) -> Tensor:
    """Truncates the mantissa to ten bits, as tensor cores do. Rounding, as cuBLAS does, errs less."""
    return (tensor.float().view(torch.int32) & -(1 << 13)).view(torch.float32).to(tensor.dtype)


class _Promote(TorchDispatchMode):
    """Keeps a model that casts by hand, as in `x.float()`, from leaving float64."""

    def __init__(self, in_tf32: bool, rounds_to_fp8: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.in_tf32, self.rounds_to_fp8 = in_tf32, rounds_to_fp8
        self.weighs_special_values = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promote(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        if self.rounds_to_fp8 and casts_to_fp8(func, kwargs or {}):
            return func(*args, **kwargs).double()
        if func is torch.ops.aten._scaled_mm.default:
            return _scaled_mm(*tree_map(promote, args), **tree_map(promote, kwargs or {}))
        self.weighs_special_values |= weighted_operand(func, args) is not None
        factors = _FACTORS.get(func.overloadpacket.__name__, ()) if self.in_tf32 else ()
        args = [cut_to_tf32(arg) if k in factors and arg.is_floating_point() else arg for k, arg in enumerate(args)]
        return func(*tree_map(promote, args), **tree_map(promote, kwargs or {}))


def casts_to_fp8(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is torch.ops.aten._to_copy.default and is_fp8(kwargs.get("dtype"))


def _scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    """An FP8 matmul with a scale for each tensor or each row, which PyTorch does not have in float64."""
    product = (a * scale_a) @ (b * scale_b)
    return product if bias is None else product + bias


class SparingZeros(TorchDispatchMode):
    """Makes matmuls and attention skip the terms whose weight is exactly zero, so that `0 * NaN` adds nothing.

    Under a causal mask, PyTorch's own attention multiplies such terms or skips them by where its blocks happen to end.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        place = weighted_operand(func, args)
        if place is None:
            return result

        def applied(weights: Tensor, values: Tensor) -> Any:
            found = func(weights, *args[1:place], values, *args[place + 1 :], **(kwargs or {}))
            return found[0] if isinstance(found, tuple) else found

        values = args[place]
        spared = applied(args[0], values.nan_to_num(0, 0, 0))
        # Attention's weights are never negative, and its first operand is not them.
        parts = [(args[0].clamp(min=0), 1), (args[0].clamp(max=0), -1)] if place == 1 else [(args[0], 1)]
        specials = {math.inf: values.isposinf(), -math.inf: values.isneginf(), math.nan: values.isnan()}
        for special, marks in specials.items():
            for weights, sign in parts if marks.any() else ():
                spared += torch.where(applied(weights, marks.to(values.dtype)) != 0, sign * special, 0.0)
        found = result[0] if isinstance(result, tuple) else result
        found.copy_(torch.where(found.isnan(), spared, found))  # Only a NaN can have come from a zero weight.
        return result


def weighted_operand(func: Any, args: Any) -> int | None:
    """Returns the position of the operand that a matmul or attention sums over, if it holds a NaN or an infinity."""
    place = _WEIGHTED.get(func.overloadpacket.__name__)
    return None if place is None or is_fake(args[place]) or args[place].sum().isfinite() else place


@contextlib.contextmanager
def in_float64(in_tf32: bool = False, rounds_to_fp8: bool = False) -> Iterator[_Promote]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Promote(in_tf32, rounds_to_fp8) as mode:
            yield mode
    finally:
        torch.set_default_dtype(usual)
