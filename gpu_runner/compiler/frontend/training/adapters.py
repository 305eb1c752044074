"""Moves a constant factor from a matmul's operand to its result, where the results are smaller.

The gradient of `base(x) + s * up(down(x))` multiplies the whole upstream gradient by `s`, for two skinny matmuls to
read. With the factor after them, they read the tensor that the base layer's gradient reads, and no other is stored.
"""

import math
from typing import Any

import torch
from torch import fx

from gpu_runner.compiler.frontend.training.editing import Editor, replace

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten.permute.default, aten.alias.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_MODERATE = 2.0**16
"""A factor beyond this, or below its inverse, may be there to keep the products in range."""


def rewrite_adapters(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if _is_scaling(node)]:
        matmuls = _matmuls_after(node)
        if not matmuls or len(set(matmuls)) < len(matmuls) or 2 * sum(map(elements_of, matmuls)) > elements_of(node):
            continue
        for matmul in matmuls:
            readers = list(matmul.users)
            scaled = Editor(matmul)(node.target, matmul, node.args[1])
            matmul.append(scaled)
            for reader in readers:
                reader.replace_input_with(matmul, scaled)
        replace(node, node.all_input_nodes[0])


def example_of(size: Any) -> int:
    """Returns a size in the traced call, or 0 if it depends on the data. It adds no guard."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def elements_of(node: fx.Node) -> int:
    return math.prod(map(example_of, node.meta["val"].shape))


def _is_scaling(node: Any) -> bool:
    """float16 has too little range to take a factor anywhere else."""
    if node.target not in _SCALINGS or not isinstance(factor := node.args[1], int | float):
        return False
    before, after = getattr(node.args[0], "meta", {}).get("val"), node.meta["val"]
    if not isinstance(before, torch.Tensor):
        return False
    is_alike = before.dtype == after.dtype and after.dtype in (torch.float32, torch.bfloat16)
    # The views that follow must suit the operand too.
    return is_alike and str(before.stride()) == str(after.stride()) and 1 / _MODERATE <= abs(factor) <= _MODERATE


def _matmuls_after(node: fx.Node) -> list[fx.Node] | None:
    """Returns the matmuls that read the tensor through views, once for each use, unless anything else reads it."""
    found: list[fx.Node] = []
    for reader in node.users:
        if reader.target is aten.mm.default:
            found += [reader] * reader.args.count(node)
        elif reader.target in _VIEWS and (later := _matmuls_after(reader)) is not None:
            found += later
        elif reader.target is not aten.sym_size.int:
            return None
    return found
