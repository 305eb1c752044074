"""Finds what a loss takes from a log-softmax, and the gradient that comes back to it.

It may take each row's element at a label, and for label smoothing each row's sum. The gradient is then a multiple of a
one-hot row, plus a multiple of the class weights.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from gpu_runner.compiler.frontend.training.adapters import example_of
from gpu_runner.compiler.frontend.training.heads.logits import Link
from gpu_runner.compiler.frontend.training.heads.nodes import (
    are_equal,
    axis_after,
    factor_of,
    has_elements,
    is_copy,
    is_sum,
    is_zero,
    readers_of,
    require,
    value_of,
)

aten = torch.ops.aten
_PASSING = (aten.view.default, aten.squeeze.dims, aten.neg.default, aten.mul.Tensor)


class Share(NamedTuple):
    """`factor` times a tensor with an element for each row. An `nll_loss_backward` stands for its nonzero elements."""

    node: Any
    factor: float


@dataclass
class Loss:
    views: list[Link] = field(default_factory=list)
    """The log-softmax, and its views and casts."""
    pick: Any = None
    """An `nll_loss_forward` or a `gather`."""
    spread: Any = None
    """A sum or a mean over the classes."""
    class_weights: fx.Node | None = None
    """Those of `spread`."""
    gradient: Any = None
    """The gradient of the log-softmax's input."""
    on_label: Share | None = None
    on_all: Share | None = None

    @property
    def picks_every_row(self) -> bool:
        """Whether `pick` does so at any size."""
        softmax, axis = self.views[0]
        labels = value_of(self.pick.args[2 if self.pick.target is aten.gather.default else 1])
        return has_elements(softmax, labels.numel() * value_of(softmax).shape[axis])


def loss_of(softmax: Any) -> Loss:
    loss, axis = Loss(), softmax.args[1] % value_of(softmax).dim()
    loss.views.append(Link(softmax, axis))
    for view in loss.views:
        for reader in readers_of(view.node):
            _take_reader(loss, view, reader)
    require(loss.pick and loss.gradient)
    _take_gradient(loss, loss.gradient.args[0], axis, 1.0, None)
    require(loss.on_label and bool(loss.on_all) == bool(loss.spread))
    require(not loss.spread or loss.picks_every_row)
    return loss


def _take_reader(loss: Loss, view: Link, reader: Any) -> None:
    node, axis = view
    if is_copy(reader):
        loss.views.append(Link(reader, axis))
    elif reader.target is aten.view.default:
        loss.views.append(Link(reader, axis_after(node, reader, axis)))
    elif reader.target is aten._log_softmax_backward_data.default:
        require(not loss.gradient and reader.args[1] is node)
        loss.gradient = reader
    elif reader.target is aten.nll_loss_forward.default:
        require(not loss.pick and axis == 1 and reader.args[0] is node and isinstance(reader.args[4], int))
        loss.pick = reader
    elif reader.target is aten.gather.default:
        require(not loss.pick and _is_along(reader.args[1], view) and _is_per_row(reader, view))
        loss.pick = reader
    elif reader.target not in (aten.nll_loss_backward.default, aten.full_like.default):
        require(not loss.spread)
        if reader.target is aten.mul.Tensor and len(readers_of(reader)) == 1:
            loss.class_weights = reader.args[reader.args[0] is node]
            require(_is_per_class(loss.class_weights, view))
            (reader,) = readers_of(reader)
        require(reader.target in (aten.sum.dim_IntList, aten.mean.dim) and len(reader.args[1] or ()) == 1)
        require(_is_along(reader.args[1][0], view))
        loss.spread = reader


def _take_gradient(loss: Loss, node: Any, axis: int, factor: float, class_weights: fx.Node | None) -> None:
    require(node.op == "call_function")
    first, view = node.args[0], Link(node, axis)
    if is_copy(node) or factor_of(node):
        _take_gradient(loss, first, axis, factor * (factor_of(node) or 1), class_weights)
    elif node.target is aten.view.default:
        _take_gradient(loss, first, axis_after(node, first, axis), factor, class_weights)
    elif is_sum(node):
        for part in node.args:
            require(has_elements(part, value_of(node).numel()))
            _take_gradient(loss, part, axis, factor, class_weights)
    elif node.target is aten.expand.default:
        require(not loss.on_all and class_weights is loss.class_weights and _is_per_row(first, view))
        loss.on_all = Share(first, factor)
    elif node.target is aten.mul.Tensor and node.args[1] is loss.class_weights and class_weights is None:
        _take_gradient(loss, first, axis, factor, loss.class_weights)
    else:
        require(not loss.on_label and class_weights is None)
        loss.on_label = _one_hot(loss, view, factor)


def _one_hot(loss: Loss, view: Link, factor: float) -> Share:
    node = view.node
    if node.target is aten.nll_loss_backward.default:
        require(loss.pick.target is aten.nll_loss_forward.default and node.args[2:6] == loss.pick.args[1:5])
        return Share(node, factor)
    require(loss.pick.target is aten.gather.default and node.target in (aten.index_put.default, aten.mul.Tensor))
    if node.target is aten.index_put.default:  # This is the gradient of a `gather`.
        zeros, indices, values, *_ = node.args
        require(len(indices) == value_of(node).dim() and _is_per_row(indices[view.axis], view))
    else:  # This is how `nll_loss2d_backward` is decomposed.
        scatter, values = node.args
        require(scatter.target is aten.scatter.value and isinstance(scatter.args[3], float) and not scatter.kwargs)
        require(_is_along(scatter.args[1], view))
        zeros, factor = scatter.args[0], factor * scatter.args[3]
    require(is_zero(zeros) and _is_per_row(values, view))
    return Share(values, factor)


def _is_along(dim: int, view: Link) -> bool:
    return dim % value_of(view.node).dim() == view.axis


def _is_per_row(node: Any, view: Link) -> bool:
    """A `gather` may leave rows out, so nothing ties its dynamic sizes to its operand's. The traced ones must match."""
    shape = [1 if k == view.axis else size for k, size in enumerate(value_of(view.node).shape)]
    own = getattr(value_of(node), "shape", ()) if isinstance(node, fx.Node) else ()
    return list(map(example_of, own)) == list(map(example_of, shape))


def _is_per_class(node: Any, view: Link) -> bool:
    shape = value_of(view.node).shape
    behind = view.axis - len(shape)
    is_vector = has_elements(node, shape[view.axis]) and -behind <= value_of(node).dim() <= len(shape)
    return is_vector and are_equal(value_of(node).shape[behind], shape[view.axis])


def mask_of(node: Any) -> tuple[fx.Node, bool] | None:
    """If a `where` discards some of the node's elements, returns its condition, and the value that keeps one."""
    count = value_of(node).numel()
    while len(readers := readers_of(node)) == 1 and has_elements(reader := readers[0], count):
        if reader.target is aten.where.self and has_elements(reader.args[0], count) and reader.args.count(node) == 1:
            return reader.args[0], reader.args[1] is node
        if reader.target not in _PASSING:
            break
        node = reader
    return None
