"""Finds the linear layer before a log-softmax, and the matmuls that its gradient goes into."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from gpu_runner.compiler.frontend.training.heads.nodes import (
    FLOATS,
    NoMatchError,
    are_equal,
    axis_after,
    factor_of,
    has_elements,
    is_backward,
    is_copy,
    is_sum,
    is_zero,
    readers_of,
    require,
    value_of,
    without_copies,
)

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


class Link(NamedTuple):
    node: Any
    axis: int
    """Where it has the classes."""


@dataclass
class Logits:
    """The way from a matmul to a log-softmax, whose input is `cap * tanh(scale * (matmul + bias))` in some layout."""

    chain: list[Link]
    bias: fx.Node | None = None
    scale: float = 1.0
    cap: float = 0.0
    """If this is 0, there is no tanh."""
    raw: list[fx.Node] = field(default_factory=list)
    """The nodes that have all the rows in their order, with the bias and without the scale and the cap."""
    final: list[fx.Node] = field(default_factory=list)
    """Likewise with those too."""

    @property
    def matmul(self) -> Any:
        return self.chain[0].node

    @property
    def factors(self) -> tuple[fx.Node, fx.Node]:
        left, right = self.matmul.args[-2:]
        return left, right

    @property
    def classes(self) -> Any:
        return value_of(self.matmul).shape[-1]

    @property
    def gain(self) -> float:
        return self.scale * (self.cap or 1)

    def read_elsewhere(self, softmax: fx.Node) -> list[fx.Node]:
        """Returns the nodes that the forward graph returns, or has another use for."""
        nodes = [link.node for link in self.chain]
        return [node for node, after in zip(nodes, [*nodes[1:], softmax], strict=True) if _has_use(node, after)]


def _has_use(node: fx.Node, besides: fx.Node | None) -> bool:
    readers = (reader for reader in readers_of(node) if reader is not besides and not is_backward(reader))
    return any(reader.target is not aten.alias.default or _has_use(reader, None) for reader in readers)


def logits_of(softmax: Any) -> Logits:
    chain = [Link(softmax.args[0], softmax.args[1] % value_of(softmax).dim())]
    while chain[0].node.target not in _MATMULS:
        chain.insert(0, _before(*chain[0]))
    logits, (matmul, axis) = Logits(chain), chain[0]
    require(axis == value_of(matmul).dim() - 1 and value_of(matmul).dtype in FLOATS)
    require(matmul.kwargs.get("alpha", 1) == matmul.kwargs.get("beta", 1) == 1)
    require(matmul.target is not aten.bmm.default or _is_shared(matmul.args[1]))
    is_whole = True
    for before, (node, axis) in zip([None, *chain], chain, strict=False):
        if node.target is aten.addmm.default or (before and is_sum(node)):
            bias = node.args[before is not None and node.args[0] is before.node]
            require(logits.bias is None and logits.gain == 1 and not logits.cap and axis == value_of(node).dim() - 1)
            require(has_elements(bias, logits.classes) and are_equal(value_of(bias).shape[-1], logits.classes))
            logits.bias, logits.raw, logits.final = bias, [], []
        elif node.target is aten.tanh.default:
            require(not logits.cap)
            logits.cap, logits.final = 1.0, []
        elif (factor := factor_of(node)) and factor != 1:
            logits.scale, logits.cap = (
                (logits.scale, logits.cap * factor) if logits.cap else (logits.scale * factor, 0.0)
            )
            logits.final = []
        is_whole &= node.target is not aten.permute.default and has_elements(node, value_of(matmul).numel())
        if is_whole and axis == value_of(node).dim() - 1:
            logits.final.append(node)
            logits.raw += [node] if logits.scale == 1 and not logits.cap else []
    return logits


def _before(node: Any, axis: int) -> Link:
    require(node.op == "call_function" and node.args and isinstance(source := node.args[0], fx.Node))
    if is_copy(node) or factor_of(node) or node.target is aten.tanh.default:
        return Link(source, axis)
    if node.target in (aten.view.default, aten.unsqueeze.default):
        return Link(source, axis_after(node, source, axis))
    if node.target is aten.permute.default:
        return Link(source, node.args[1][axis] % value_of(node).dim())
    if node.target is aten.slice.Tensor:
        require(are_equal(value_of(source).shape[axis], value_of(node).shape[axis]))
        return Link(source, axis)
    require(is_sum(node))
    source = source if has_elements(source, value_of(node).numel()) else node.args[1]
    require(has_elements(source, value_of(node).numel()) and value_of(source).dim() == value_of(node).dim())
    return Link(source, axis)


def _is_shared(matrices: fx.Node) -> bool:
    """A frozen weight is expanded to a batch where the hidden states have gaps."""
    return are_equal(value_of(matrices).stride(0), 0)


class Use(NamedTuple):
    """A node that is one of the operator's gradients, or its transpose."""

    node: Any
    result: str
    is_transposed: bool = False


@dataclass
class Gradients:
    uses: list[Use] = field(default_factory=list)
    upstream: fx.Node | None = None
    """A gradient that the logits get from elsewhere."""
    joins: list[fx.Node] = field(default_factory=list)
    """The forward nodes that it may be the gradient of."""


def gradients_of(logits: Logits, node: Any) -> Gradients:
    """Follows the gradient of the log-softmax's input. Every factor on the way must be one that the forward has."""
    found, gain, is_capped = Gradients(), 1.0, False
    tanh = next((link.node for link in logits.chain if link.node.target is aten.tanh.default), None)
    while node is not None:
        is_complete = math.isclose(gain, logits.gain, rel_tol=1e-12) and is_capped == bool(logits.cap)
        uses = {reader: _uses(logits, node, reader) if is_complete else [] for reader in readers_of(node)}
        found.uses += [use for own in uses.values() for use in own]
        onward = [reader for reader, own in uses.items() if not own]
        require(len(onward) <= 1)
        before, node = node, next(iter(onward), None)
        if node is None or is_copy(node) or node.target in (aten.view.default, aten.squeeze.dims):
            continue
        if node.target in (aten.permute.default, aten.slice_scatter.default, aten.slice_backward.default):
            is_padding = node.target is not aten.slice_scatter.default or is_zero(node.args[0])
            require(is_padding and not found.upstream and not found.uses)
        elif factor := factor_of(node):
            gain *= factor
        elif is_sum(node):
            require(not found.upstream and not found.uses and node.args[0] is not node.args[1])
            found.upstream = node.args[node.args[0] is before]
            require(has_elements(found.upstream, value_of(logits.matmul).numel()))
            found.joins = logits.final if gain == 1 and not is_capped else logits.raw if is_complete else []
        else:
            require(not is_capped and _is_tanh_gradient(node, before, tanh))
            is_capped = True
    require(found.uses)
    return found


def _is_tanh_gradient(node: Any, gradient: fx.Node, tanh: fx.Node | None) -> bool:
    if node.target not in (aten.tanh_backward.default, aten.mul.Tensor) or node.args[0] is not gradient:
        return False
    if node.target is aten.tanh_backward.default:
        return without_copies(node.args[1]) is tanh
    slope = node.args[1]
    if getattr(slope, "target", None) is not aten.sub.Tensor or slope.args[0] != 1 or slope.kwargs:
        return False
    square = slope.args[1]
    return getattr(square, "target", None) is aten.mul.Tensor and all(without_copies(x) is tanh for x in square.args)


def _uses(logits: Logits, gradient: fx.Node, reader: Any, is_turned: bool = False) -> list[Use]:
    """Says which gradients a reader is, or leads to. It is none if the gradient only passes through it."""
    hidden, weight = map(value_of, logits.factors)
    if reader.target is aten.sum.dim_IntList and not is_turned:
        shape = value_of(gradient).shape
        is_over_rows = sorted(dim % len(shape) for dim in reader.args[1] or ()) == [*range(len(shape) - 1)]
        return [Use(reader, "d_bias")] if is_over_rows and are_equal(shape[-1], logits.classes) else []
    if reader.target is aten.permute.default and value_of(reader).dim() == 2 and not is_turned:
        found = [_uses(logits, reader, later, True) for later in readers_of(reader)]
        return [use for own in found for use in own] if all(found) else []
    if reader.target is not logits.matmul.target and reader.target is not aten.mm.default:
        return []
    is_left = reader.args[0] is gradient
    other = value_of(reader.args[is_left])
    # With the gradient on the left, the result is `gradient @ weight.T` or `gradient.T @ hidden`.
    if _is_view_of(other, weight, is_transposed=is_left) and is_left != is_turned:
        return [Use(reader, "d_hidden", not is_left)]
    if other.dim() == 2 and _is_view_of(other, hidden, is_transposed=not is_left) and is_left == is_turned:
        return [Use(reader, "d_weight", not is_left)]
    raise NoMatchError


def _is_view_of(tensor: Tensor, other: Tensor, is_transposed: bool) -> bool:
    def layout(x: Tensor) -> list[str]:
        return [f"{size} {1 if are_equal(size, 1) else step}" for size, step in zip(x.shape, x.stride(), strict=True)]

    axes = layout(other)
    axes[-2:] = axes[-2:][::-1] if is_transposed else axes[-2:]
    is_shared = StorageWeakRef(tensor.untyped_storage()) == StorageWeakRef(other.untyped_storage())
    return is_shared and layout(tensor) == axes and are_equal(tensor.storage_offset(), other.storage_offset())
