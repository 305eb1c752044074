"""Says what the compiler will make of an operator in the joint graph, and what it costs there, in bytes moved."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gpu_runner.compiler.ir.expr import COSTLY, KINDS
from gpu_runner.compiler.lowering.ops import LOWERINGS, elementwise, indexing, norms, reductions
from gpu_runner.problem.memory import dtype_name

UNKNOWN_SIZE = 4096
"""This stands for a size that depends on the data."""
_FORMULAS = {*elementwise.OPS, *indexing.OPS, *norms.OPS, *reductions.OPS, "keep_mask"}
"""Beside the pointwise operators, these are lowered to formulas that a reader's nest takes in."""
_TRANSCENDENTAL = COSTLY | {"sigmoid", "silu", "mish", "gelu", "elu", "softplus", "digamma", "softmax_given"}


class Prices(NamedTuple):
    """The bytes that move in the time of one operation on one element. Much of it hides behind a kernel's traffic."""

    simple: float
    transcendental: float


CPU = Prices(simple=0.125, transcendental=2.5)
GPU = Prices(simple=0.03, transcendental=0.3)


def value_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def name_of(node: fx.Node) -> str:
    """Returns the name that an operator's lowering would have, or nothing if the node is no operator."""
    if not isinstance(op := node.target, torch._ops.OpOverload):
        return ""
    if op is torch.ops.prims.convert_element_type.default:
        return "_to_copy"
    return op.overloadpacket.__name__ if op.namespace in ("aten", "fusewright") else ""


def source_of(node: fx.Node) -> fx.Node:
    """Returns the operator that a node picks a result of, or else the node."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: fx.Node) -> bool:
    op = source_of(node).target
    return isinstance(op, torch._ops.OpOverload) and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def readers_of(node: fx.Node) -> list[fx.Node]:
    """Returns the nodes that read a value, or a view of it, and not only its sizes."""
    found = [reader for user in node.users for reader in (readers_of(user) if is_view(user) else [user])]
    return [reader for reader in found if not isinstance(value_of(reader), torch.SymInt)]


def _tensors(*nodes: fx.Node) -> list[Tensor]:
    values = [value if isinstance(value, list | tuple) else [value] for value in map(value_of, nodes)]
    return [each for listed in values for each in listed if isinstance(each, Tensor)]


def is_fused(node: fx.Node) -> bool:
    """Returns whether the operator is lowered, so that its operands need not be in memory."""
    node = source_of(node)
    if name_of(node) not in LOWERINGS:
        return False
    tensors = _tensors(node, *node.all_input_nodes)
    is_on_one_device = len({tensor.device for tensor in tensors}) == 1
    return is_on_one_device and all(dtype_name(tensor.dtype) in KINDS and _elements(tensor) for tensor in tensors)


def is_formula(node: fx.Node) -> bool:
    """Returns whether a nest can compute the operator on its way. A scan, a sort or a scatter needs its own."""
    name = name_of(source_of(node))
    return (_is_pointwise(source_of(node)) or name in _FORMULAS) and "cum" not in name and is_fused(node)


def _is_pointwise(node: fx.Node) -> bool:
    is_tagged = isinstance(node.target, torch._ops.OpOverload) and torch.Tag.pointwise in node.target.tags
    return is_tagged or name_of(node).endswith("_given")


def reduces(node: fx.Node) -> bool:
    return (name_of(node) in norms.OPS or name_of(node) in reductions.OPS) and not _is_pointwise(node)


def bytes_of(node: fx.Node) -> int:
    return sum(_elements(tensor) * tensor.element_size() for tensor in _tensors(node))


def work_of(node: fx.Node) -> float:
    """Prices a formula's arithmetic. A reduction walks its operand once more, whatever else reads that."""
    name, results = name_of(node), _tensors(node)
    if not (name and results) or is_view(node):
        return 0
    prices, count = CPU if results[0].is_cpu else GPU, max(map(_elements, _tensors(node, *node.all_input_nodes)))
    if reduces(node):
        return count * (results[0].element_size() + prices.transcendental * ("softmax" in name))
    is_square = name == "pow" and node.args[1] in (2, 3)
    is_log = name == "softmax_given" and node.args[3]
    is_slow = name in _TRANSCENDENTAL and not (is_square or is_log)
    return _elements(results[0]) * (prices.transcendental if is_slow else prices.simple)


def _elements(tensor: Tensor) -> int:
    """Counts at the traced sizes, without adding a guard."""
    sizes = (size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape)
    return math.prod(UNKNOWN_SIZE if size is None else int(size) for size in sizes)
