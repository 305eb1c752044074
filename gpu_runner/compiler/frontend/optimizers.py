"""Takes an optimizer's step apart by tensor, so that all that is done to one parameter fuses into one pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims

aten = torch.ops.aten
_ALIKE = (
    "abs add addcdiv addcmul ceil clamp_max clamp_min cos div erf exp expm1 floor lerp log log1p mul neg pow "
    "reciprocal round rsqrt sigmoid sign sin sqrt sub tanh trunc"
)
_EACH: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _ALIKE.split()} | {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "max": torch.max,
    "zero": torch.zeros_like,
    "copy": aten.copy.default,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {inductor_prims.fma: lambda a, b, c: a * b + c}
    for name, each in _EACH.items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            # These take their factors as one tensor, which they read on the host.
            if not (overload.endswith("out") or (name.startswith("addc") and overload == "Tensor")):
                table[getattr(packet, overload)] = functools.partial(_for_each, each)
    return table


def _for_each(each: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    columns = (arg if isinstance(arg, list | tuple) else [arg] * count for arg in args)
    return [each(*row, **kwargs) for row in zip(*columns, strict=True)]
