"""Counts arithmetic, in operations on single elements, for a block of Triton IR and for a call into PyTorch."""

import math
import re
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from gpu_runner.measure.traffic.ir import Block, Operation

_MULTIPLY_ADD = {"ieee": 1.5, "tf32x3": 0.6, "tf32": 0.2, "half": 0.1}
"""What a matmul's multiply-add counts as, from the ratios of an H100's peak rates."""


def operations_in(block: Block) -> float:
    """Returns what one program computes in one pass through the block, without the loops and branches in it."""
    return sum(map(_operations, block.operations))


def _operations(operation: Operation) -> float:
    name = operation.name
    if name == "tt.dot":
        precision = re.search(r"inputPrecision = (\w+)", operation.text)
        is_single = bool(re.search(r"tensor<[\dx]+xf(32|64)> \*", operation.text))
        kind = (precision[1] if precision else "ieee") if is_single else "half"
        return math.prod(operation.shape()) * operation.shape(0)[-1] * _MULTIPLY_ADD.get(kind, _MULTIPLY_ADD["tf32x3"])
    if name in ("tt.reduce", "tt.scan"):
        return math.prod(operation.shape(0))
    is_arithmetic = name.startswith(("arith.", "math.")) or "elementwise" in name
    return math.prod(operation.shape()) if is_arithmetic and name != "arith.constant" else 0


def matmul_operations(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    """Returns the arithmetic of a matmul or a convolution, or 0 for any other operator."""
    if not (formula := flop_registry.get(operator.overloadpacket)):
        return 0
    return multiply_adds(formula(*args, **kwargs, out_val=result) / 2, args[0].dtype)


def multiply_adds(count: float, dtype: torch.dtype) -> float:
    single = "tf32" if torch.backends.cuda.matmul.allow_tf32 else "ieee"
    return count * _MULTIPLY_ADD[single if dtype.itemsize >= 4 else "half"]
