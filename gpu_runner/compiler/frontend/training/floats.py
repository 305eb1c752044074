"""Computes in the graph the floats that follow from dynamic sizes, such as BatchNorm's `n / (n - 1)`.

A graph's only symbolic numbers are integers, so such a float would otherwise fix the batch size.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.compiler.frontend.training.editing import Editor

aten = torch.ops.aten
_BINARY = {operator.add: aten.add, operator.sub: aten.sub, operator.mul: aten.mul, operator.truediv: aten.div}
_UNARY = {operator.neg: aten.neg.default, torch._sym_sqrt: aten.sqrt.default, torch.sym_float: aten.alias.default}  # type: ignore[attr-defined]
_READERS = {form: op.Tensor for op in _BINARY.values() for form in (op.Tensor, op.Scalar)}


def with_floats_as_tensors(graph: fx.Graph, varies: Callable[[torch.SymFloat], bool]) -> None:
    for node in [node for node in graph.nodes if node.target in _READERS]:
        result, tensor = node.meta["val"], getattr(node.args[0], "meta", {}).get("val")
        # A float32 scalar promotes as a Python float does, unless the other operand is a narrower scalar.
        is_alike = result.dtype == torch.float32 or (result.element_size() == 2 and result.dim() > 0)
        number = getattr(node.args[1], "meta", {}).get("val")
        if is_alike and isinstance(tensor, Tensor) and isinstance(number, torch.SymFloat) and varies(number):
            with contextlib.suppress(UnknownSizeError):
                node.args = (node.args[0], _as_tensor(node.args[1], Editor(node), result.device), *node.args[2:])
                node.target = _READERS[node.target]


def _as_tensor(number: Any, emit: Editor, device: torch.device) -> fx.Node:
    if not isinstance(number, fx.Node) or not isinstance(number.meta["val"], torch.SymFloat):
        return emit(aten.scalar_tensor.default, number, dtype=torch.float32, device=device)
    if number.target is operator.pow and not isinstance(number.args[1], fx.Node):
        return emit(aten.pow.Tensor_Scalar, _as_tensor(number.args[0], emit, device), number.args[1])
    target: Any = number.target
    if not (op := _BINARY[target].Tensor if target in _BINARY else _UNARY.get(target)):
        raise UnknownSizeError
    return emit(op, *(_as_tensor(operand, emit, device) for operand in number.args))
