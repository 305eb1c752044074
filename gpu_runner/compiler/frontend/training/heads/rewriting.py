"""Replaces a linear layer, its log-softmax and their gradients with `linear_cross_entropy`.

There are three forms:

- If the loss's gradient is a scalar times what the forward graph knows, one call there also forms the gradients, and
  the backward graph only scales them.
- Otherwise each half has a call, and the second computes the logits again.
- If the logits are needed anyway, the forward graph stays as it is. The backward graph's call reads them.
"""

import operator
from typing import Any

import torch
from torch import fx

from gpu_runner.compiler.frontend.training.adapters import elements_of, example_of
from gpu_runner.compiler.frontend.training.editing import Editor, saved
from gpu_runner.compiler.frontend.training.heads.factoring import factored
from gpu_runner.compiler.frontend.training.heads.logits import Link, gradients_of, logits_of
from gpu_runner.compiler.frontend.training.heads.losses import Share, loss_of, mask_of
from gpu_runner.compiler.frontend.training.heads.nodes import (
    NoMatchError,
    are_equal,
    descendants,
    has_elements,
    is_backward,
    readers_of,
    require,
    value_of,
)
from gpu_runner.compiler.frontend.training.heads.operator import linear_cross_entropy

aten = torch.ops.aten
FEWEST_CLASSES, FEWEST_LOGITS = 256, 1 << 16
"""Fewer logits take little memory and stay in the cache, so chunks gain nothing."""
NONE, MEAN = 0, 1
"""ATen's numbers for a loss's `reduction`."""


def rewrite_heads(graph: fx.Graph) -> None:
    for softmax in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        if not softmax.users:  # Nothing needs it, so an earlier rewrite may have erased it.
            continue
        try:
            head = _Head(softmax)
        except NoMatchError:
            continue
        head.rewrite()
        _sort(graph)
        graph.eliminate_dead_code()


class _Head:
    """The constructor matches, and raises `NoMatchError` before anything is changed."""

    def __init__(self, softmax: fx.Node) -> None:
        require(elements_of(softmax) >= FEWEST_LOGITS and not is_backward(softmax))
        self.graph, self.logits, self.loss = softmax.graph, logits_of(softmax), loss_of(softmax)
        logits, loss = self.logits, self.loss
        require(example_of(logits.classes) >= FEWEST_CLASSES and elements_of(logits.factors[0]))
        self.gradients = gradients_of(logits, loss.gradient)
        self.results = list(dict.fromkeys(use.result for use in self.gradients.uses))
        self.stored = self._stored(logits.read_elsewhere(softmax))
        given = [loss.class_weights, *loss.pick.args[1:3]]
        require(self.stored or descendants(self.graph, filter(None, [loss.pick, loss.spread])).isdisjoint(given))
        self.forward, self.backward = Editor(loss.pick), Editor(loss.gradient)

    def _stored(self, read: list[fx.Node]) -> fx.Node | None:
        """Returns the logits that the backward graph is to read, if any."""
        logits, gradients = self.logits, self.gradients
        usable = gradients.joins if gradients.upstream else [*logits.raw, *logits.final]
        if read or gradients.upstream:
            found = [node for node in usable if node in read]
            require(found)
            return found[-1]
        # With few rows, the logits are smaller than the weight's gradient that would be saved in their place.
        weight = value_of(logits.factors[1])
        is_smaller = elements_of(logits.matmul) < example_of(weight.shape[-2]) * example_of(weight.shape[-1])
        return usable[0] if usable and is_smaller and "d_weight" in self.results else None

    def rewrite(self) -> None:
        loss, emit = self.loss, self.backward
        self._read_layer()
        self._read_labels()
        shares = [self._share(share) for share in (loss.on_label, loss.on_all) if share]
        if self.stored:
            found = self._call(emit, self.results, shares, **self._stored_operands())
        else:
            found = self._without_logits(shares)
        for node, result, is_transposed in self.gradients.uses:
            value = emit(aten.permute.default, found[result], [1, 0]) if is_transposed else found[result]
            if result == "d_bias":
                value = _reshaped(emit, value, [1] * (value_of(node).dim() - 1) + [-1])
            elif value_of(node).dim() == 3:
                value = _reshaped(emit, value, emit.shape_of(self.logits.factors[0]))
            node.replace_all_uses_with(_cast(emit, _contiguous(emit, value), value_of(node).dtype))

    # The operands. Those with an element for each row are flat, and follow the log-softmax's rows.

    def _read_layer(self) -> None:
        """Also follows each row's number from the matmul to the log-softmax, in tensors that have one class."""
        logits, emit = self.logits, self.forward
        hidden, weight = logits.factors
        if value_of(hidden).dim() == 3:
            hidden = _reshaped(emit, hidden, [-1, emit.shape_of(hidden)[-1]])
            weight = emit(aten.select.int, weight, 0, 0)
        self.hidden, self.weight = hidden, emit(aten.permute.default, weight, [1, 0])
        (self.rows, _), (self.classes, _) = emit.shape_of(hidden), emit.shape_of(self.weight)
        self.device = value_of(hidden).device
        numbers = self._arange(self.rows)
        numbers = _reshaped(emit, numbers, [*emit.shape_of(logits.factors[0])[:-1], 1])
        self.keeps_rows = has_elements(self.loss.views[0].node, value_of(logits.matmul).numel())
        narrow: dict[Any, fx.Node] = {}
        for link in (*logits.chain, *self.loss.views):
            is_view = link in self.loss.views[1:]
            numbers = narrow[link.node] = self._narrowed(link, narrow[link.node.args[0]] if is_view else numbers)
            for size in [user for user in link.node.users if user not in readers_of(link.node)]:
                is_classes = size.args[1] % value_of(link.node).dim() == link.axis
                size.args = (self.weight, 0) if is_classes else (numbers, size.args[1])
        self.narrow, self.numbers = narrow, _reshaped(emit, narrow[self.loss.views[0].node], [-1])

    def _narrowed(self, link: Link, numbers: fx.Node) -> fx.Node:
        (node, axis), emit = link, self.forward
        if node.target is aten.view.default:
            return _reshaped(emit, numbers, [1 if k == axis else size for k, size in enumerate(node.args[1])])
        if node.target is aten.permute.default:
            others = [dim % len(node.args[1]) for k, dim in enumerate(node.args[1]) if k != axis]
            self.keeps_rows &= others == sorted(others)
        elif node.target is aten.slice.Tensor:
            if are_equal(value_of(node).numel(), value_of(node.args[0]).numel()):
                return numbers
        elif node.target is not aten.unsqueeze.default:
            return numbers
        return emit(node.target, numbers, *node.args[1:])

    def _read_labels(self) -> None:
        pick, emit = self.loss.pick, self.forward
        self.counts: fx.Node | None = None
        if pick.target is aten.gather.default:
            self.labels = _cast(emit, _reshaped(emit, pick.args[2], [-1]), torch.int64)
            if not self.loss.picks_every_row:
                first = emit(aten.full_like.default, pick.args[2], 0)
                numbers = emit(aten.gather.default, self.narrow[pick.args[0]], pick.args[1], first)
                self.numbers, self.keeps_rows = _reshaped(emit, numbers, [-1]), False
            return
        _, target, class_weights, _, ignored = pick.args
        target = _cast(emit, target, torch.int64)
        self.counts = emit(aten.ne.Scalar, target, ignored)
        self.labels = self._where(emit, self.counts, target)
        self.row_weights = _cast(emit, self.counts, torch.float32)
        if class_weights:
            weights = emit(aten.gather.default, _cast(emit, class_weights, torch.float32), 0, self.labels)
            self.row_weights = self._where(emit, self.counts, weights)
        self.total_weight = emit(aten.sum.dim_IntList, self.row_weights, [0])

    def _share(self, share: Share) -> fx.Node:
        (node, factor), emit = share, self.backward
        if node.target is not aten.nll_loss_backward.default:
            return emit(aten.mul.Tensor, _cast(emit, _reshaped(emit, node, [-1]), torch.float32), factor)
        gradient = _cast(emit, node.args[0], torch.float32)
        if node.args[4] == MEAN:
            gradient = emit(aten.div.Tensor, gradient, self.total_weight)
        weighted = emit(aten.mul.Tensor, emit(aten.mul.Tensor, self.row_weights, gradient), -factor)
        return self._where(emit, self.counts, weighted)

    def _stored_operands(self) -> dict[str, Any]:
        emit, shape = self.backward, [self.rows, self.classes]
        upstream = self.gradients.upstream and _reshaped(emit, self.gradients.upstream, shape)
        is_final = self.stored in self.logits.final
        return {"logits": _reshaped(emit, self.stored, shape), "upstream": upstream, "is_final": is_final}

    # The calls.

    def _call(self, emit: Editor, results: list[str], shares: list[fx.Node], **given: Any) -> dict[str, fx.Node]:
        logits, vectors = self.logits, {"bias": self.logits.bias, "class_weights": self.loss.class_weights}
        given |= {name: _cast(emit, _reshaped(emit, x, [-1]), torch.float32) for name, x in vectors.items() if x}
        given |= {name: self._by_row(emit, x) for name, x in zip(("on_label", "on_all"), shares, strict=False)}
        operands = self.hidden, self.weight, self._by_row(emit, self.labels, -1), " ".join(results)
        call = emit(linear_cross_entropy._opoverload, *operands, float(logits.scale), float(logits.cap), **given)
        found = {name: emit(operator.getitem, call, k) for k, name in enumerate(results)}
        if emit is self.forward:  # A checkpoint around it would only do all the work twice.
            for node in (call, *found.values()):
                saved(node)
        return found

    def _without_logits(self, shares: list[fx.Node]) -> dict[str, fx.Node]:
        loss, emit = self.loss, self.forward
        _sort(self.graph)
        unknown = descendants(self.graph, [self.logits.matmul, *self._later_draws()])
        # Looking each label up makes it a bounds check, as eager's is.
        self.labels = emit(aten.gather.default, self._arange(self.classes), 0, self.labels)
        wanted, values = self._wanted(unknown), ["picked", *(["spread"] if loss.spread else [])]
        factor, units = self._factored(shares, unknown, wanted)
        given = {"wanted": self._by_row(emit, wanted)} if wanted else {}
        found = self._call(emit, values + (self.results if factor else []), units, **given)
        self._replace_readers(found)
        return self._scaled(found, factor, shares) if factor else self._call(self.backward, self.results, shares)

    def _factored(
        self, shares: list[fx.Node], unknown: set[fx.Node], wanted: fx.Node | None
    ) -> tuple[fx.Node | None, list[fx.Node]]:
        """Returns what the backward graph is to scale the gradients by, and the shares without that factor."""
        if value_of(self.hidden).dtype == torch.float16:  # Without the loss's scale, its gradients would underflow.
            return None, []
        if found := factored(shares, unknown, self.forward):
            return found
        if self.results == ["d_hidden"] and len(shares) == 1:  # Each row of that can have a factor of its own.
            ones = wanted or self.forward(aten.full_like.default, self.labels, 1)
            return shares[0], [_cast(self.forward, ones, torch.float32)]
        return None, []

    def _scaled(self, found: dict[str, fx.Node], factor: fx.Node, shares: list[fx.Node]) -> dict[str, fx.Node]:
        """An ignored row gets no factor, which is infinite if all of them are ignored."""
        emit = self.backward
        counts = emit(aten.ne.Scalar, shares[0], 0)
        if shares[1:]:
            counts = emit(aten.logical_or.default, counts, emit(aten.ne.Scalar, shares[1], 0))
        factor = _cast(emit, factor, torch.float32)
        scaled = {}
        for name in self.results:
            if name == "d_hidden":
                own = emit(aten.unsqueeze.default, self._by_row(emit, self._where(emit, counts, factor)), 1)
            else:
                own = self._where(emit, emit(aten.any.dim, counts, 0), factor)
            scaled[name] = emit(aten.mul.Tensor, found[name], own)
        return scaled

    def _wanted(self, unknown: set[fx.Node]) -> fx.Node | None:
        """Returns the rows whose values the loss keeps, unless that may be all of them."""
        emit, found = self.forward, self.counts
        for reader in filter(None, [None if self.counts else self.loss.pick, self.loss.spread]):
            if not (mask := mask_of(reader)) or mask[0] in unknown:
                return None
            own = _reshaped(emit, mask[0] if mask[1] else emit(aten.logical_not.default, mask[0]), [-1])
            found = emit(aten.logical_or.default, found, own) if found else own
        return found

    def _replace_readers(self, found: dict[str, fx.Node]) -> None:
        pick, spread, emit = self.loss.pick, self.loss.spread, self.forward
        picked = self._by_loss(found["picked"])
        if self.counts:
            weighted = emit(aten.mul.Tensor, emit(aten.neg.default, picked), self.row_weights)
            losses, reduction = self._where(emit, self.counts, weighted), pick.args[3]
            loss = losses if reduction == NONE else emit(aten.sum.dim_IntList, losses, [0])
            loss = emit(aten.div.Tensor, loss, self.total_weight) if reduction == MEAN else loss
            for part in list(pick.users):
                part.replace_all_uses_with(_cast(emit, (loss, self.total_weight)[part.args[1]], value_of(part).dtype))
        else:
            picked = _reshaped(emit, picked, emit.shape_of(pick.args[2]))
            pick.replace_all_uses_with(_cast(emit, picked, value_of(pick).dtype))
        if spread:
            total, source = self._by_loss(found["spread"]), spread.args[0]
            total = emit(aten.div.Tensor, total, self.classes) if spread.target is aten.mean.dim else total
            shape = emit.shape_of(next(self.narrow[x] for x in (source, *source.args) if x in self.narrow))
            if value_of(spread).dim() < len(shape):
                del shape[spread.args[1][0]]
            spread.replace_all_uses_with(_cast(emit, _reshaped(emit, total, shape), value_of(spread).dtype))

    # What they are built with.

    def _by_row(self, emit: Editor, x: fx.Node, elsewhere: int = 0) -> fx.Node:
        """Moves a vector from the log-softmax's rows to the matmul's."""
        if self.keeps_rows:
            return x
        blank = emit(aten.full.default, [self.rows], elsewhere, dtype=value_of(x).dtype, device=self.device)
        return emit(aten.index_put.default, blank, [self.numbers], x)

    def _by_loss(self, x: fx.Node) -> fx.Node:
        return x if self.keeps_rows else self.forward(aten.gather.default, x, 0, self.numbers)

    def _arange(self, end: Any) -> fx.Node:
        return self.forward(aten.arange.start_step, 0, end, 1, dtype=torch.int64, device=self.device)

    def _where(self, emit: Editor, condition: fx.Node | None, x: fx.Node) -> fx.Node:
        zero = emit(aten.scalar_tensor.default, 0, dtype=value_of(x).dtype, device=self.device)
        return emit(aten.where.self, condition, x, zero)

    def _later_draws(self) -> list[fx.Node]:
        """Returns the random operators after the loss. They must keep their order, so none can move before it."""
        nodes = list(self.graph.nodes)
        later = nodes[nodes.index(self.logits.matmul) :]
        return [node for node in later if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())]


def _cast(emit: Editor, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    return x if value_of(x).dtype == dtype else emit(aten._to_copy.default, x, dtype=dtype)


def _contiguous(emit: Editor, x: fx.Node) -> fx.Node:
    """Asking the tensor itself could add a guard."""
    step: Any = 1
    for size, stride in zip(reversed(value_of(x).shape), reversed(value_of(x).stride()), strict=True):
        if not (are_equal(size, 1) or are_equal(stride, step)):
            return emit(aten.clone.default, x, memory_format=torch.contiguous_format)
        step = step * size
    return x


def _reshaped(emit: Editor, x: Any, shape: list[Any]) -> fx.Node:
    return emit(aten.view.default, _contiguous(emit, x), shape)


def _sort(graph: fx.Graph) -> None:
    """Moves each node that comes after one of its users to just before that. It joins that user's half."""
    placed: set[fx.Node] = set()

    def place(node: fx.Node) -> None:
        placed.add(node)
        for source in node.all_input_nodes:
            if source not in placed:
                node.prepend(source)
                if is_backward(source) and not is_backward(node):
                    source.meta["partitioner_tag"] = "is_forward"
                place(source)

    for node in list(graph.nodes):
        if node not in placed:
            place(node)
