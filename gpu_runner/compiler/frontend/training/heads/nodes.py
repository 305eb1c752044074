"""Questions about the joint graph's nodes. None of them adds a guard on a size."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
COPIES = (aten.alias.default, aten.clone.default, aten._to_copy.default)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class NoMatchError(Exception):
    """The graph has something else here."""


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


def value_of(node: Any) -> Tensor:
    value: Tensor = node.meta["val"]
    return value


def are_equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def has_elements(node: Any, count: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(value_of(node), Tensor) and are_equal(value_of(node).numel(), count)


def readers_of(node: fx.Node) -> list[Any]:
    """Returns the users that need more than its sizes."""
    return [user for user in node.users if user.target is not aten.sym_size.int]


def is_backward(node: fx.Node) -> bool:
    return node.op != "output" and node.meta.get("partitioner_tag") == "is_backward"


def is_copy(node: Any) -> bool:
    """Returns whether it has its operand's shape and, but for rounding, its values."""
    if node.target not in COPIES:
        return False
    before, after = value_of(node.args[0]), value_of(node)
    return before.dtype in FLOATS and after.dtype in FLOATS and before.device == after.device


def without_copies(node: Any) -> Any:
    while isinstance(node, fx.Node) and is_copy(node):
        node = node.args[0]
    return node


def is_zero(node: Any) -> bool:
    place = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}.get(node.target)
    return place is not None and not isinstance(node.args[place], fx.Node) and node.args[place] == 0


def factor_of(node: Any) -> float | None:
    """Returns the constant that the node multiplies its first operand by, if it does that."""
    is_product = node.target in (aten.mul.Tensor, aten.mul.Scalar)
    if not (is_product or node.target in (aten.div.Tensor, aten.div.Scalar)):
        return None
    if not isinstance(number := node.args[1], int | float) or number == 0 or not math.isfinite(number):
        return None
    return number if is_product else 1 / number


def is_sum(node: Any) -> bool:
    is_plain = node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1
    return is_plain and all(isinstance(arg, fx.Node) and isinstance(value_of(arg), Tensor) for arg in node.args)


def axis_after(before: fx.Node, after: fx.Node, axis: int) -> int:
    """Returns where a reshape has an axis, which it must leave whole."""
    old, new = value_of(before).shape, value_of(after).shape
    for k, size in enumerate(new):
        if are_equal(size, old[axis]) and are_equal(math.prod(new[:k]), math.prod(old[:axis])):
            return k
    raise NoMatchError


def descendants(graph: fx.Graph, roots: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
