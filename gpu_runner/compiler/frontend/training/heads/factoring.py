"""Splits a loss's gradient into a scalar that comes from upstream, and tensors that the forward graph can compute."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gpu_runner.compiler.frontend.training.editing import Editor
from gpu_runner.compiler.frontend.training.heads.nodes import COPIES, descendants, is_zero, value_of

aten = torch.ops.aten
_IN_THE_FIRST = (
    *COPIES,
    *(aten.view.default, aten.expand.default, aten.unsqueeze.default, aten.squeeze.dims, aten.permute.default),
    *(aten.slice.Tensor, aten.neg.default, aten.sum.dim_IntList, aten.div.Tensor, aten.div.Scalar, aten.mul.Scalar),
)
"""These operators are linear in their first operand."""
_IN_TWO = dict.fromkeys([aten.add.Tensor, aten.sub.Tensor, aten.slice_scatter.default, aten.select_scatter.default], 0)
_IN_TWO |= {aten.where.self: 1}
"""These are linear in two operands together, from this one on."""


def factored(
    targets: Sequence[fx.Node], unknown: Collection[fx.Node], emit: Editor
) -> tuple[fx.Node, list[fx.Node]] | None:
    """Returns a scalar, and the tensors that it multiplies to give `targets`. They depend on nothing `unknown`."""
    graph = targets[0].graph
    tangents = [node for node in graph.find_nodes(op="placeholder") if "tangents" in str(node.target)]
    upstream, pending, linear = descendants(graph, tangents), set(targets), list[fx.Node]()
    for node in (node for node in reversed(graph.nodes) if node in pending):
        if len(pending) == 1 and isinstance(value_of(node), Tensor) and value_of(node).dim() == 0:
            break
        sources = [source for source in node.all_input_nodes if source in upstream]
        is_known = all(source in upstream or source not in unknown for source in node.all_input_nodes)
        if not (sources and is_known and _is_linear(node, sources)):
            return None
        pending.remove(node)
        pending.update(sources)
        linear.append(node)
    (scalar,) = pending
    units = {scalar: emit(aten.full.default, [], 1, dtype=value_of(scalar).dtype, device=value_of(scalar).device)}
    for node in reversed(linear):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: units.get(source, source))
        units[node] = emit(node.target, *args, **kwargs)
    return scalar, [units[target] for target in targets]


def _is_linear(node: Any, sources: Sequence[fx.Node]) -> bool:
    if (first := _IN_TWO.get(node.target)) is not None:
        pair = node.args[first : first + 2]
        is_pair_linear = all(isinstance(arg, fx.Node) and (arg in sources or is_zero(arg)) for arg in pair)
        return is_pair_linear and set(sources) <= set(pair)
    if len(sources) > 1 or node.args.count(sources[0]) != 1 or not isinstance(value_of(node), Tensor):
        return False
    is_linear = node.target is aten.mul.Tensor or (node.target in _IN_THE_FIRST and node.args[0] is sources[0])
    return is_linear and value_of(node).is_floating_point()
