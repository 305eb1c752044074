"""Dropout with a counter-based generator, so that the backward graph computes the mask again and saves none.

A call draws one key for each dropout from torch's generator, before anything else. `keep_mask` is then a pure function
of the key and an element's position. `lowering/ops/random.py` computes the same bits in a kernel.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.frontend.training.editing import Editor, recomputed, replace, saved
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.lowering.ops.random import ROUNDS, threshold
from gpu_runner.problem.dropout import draws_a_mask, with_masks

aten = torch.ops.aten
KEY_RANGE = (-(2**31), 2**31)


@torch.library.custom_op("fusewright::keep_mask", mutates_args=())
def keep_mask(keys: Tensor, index: int, size: Sequence[int], p: float) -> Tensor:
    """Returns a contiguous mask in which each element is False with probability `p`. Its key is `keys[index]`."""
    rows, columns = (torch.arange(n, dtype=torch.int32, device=keys.device) for n in _as_matrix(size))
    first, second = keys[index]
    start = _mixed(_mixed(rows + first) ^ second)[:, None]
    return (_mixed(_mixed(columns + start) ^ (rows[:, None] + second)) >= threshold(p)).view(tuple(size))


@keep_mask.register_fake
def _(keys: Tensor, index: int, size: Sequence[int], p: float) -> Tensor:
    return keys.new_empty(size, dtype=torch.bool)


def _as_matrix(size: Sequence[int]) -> tuple[int, int]:
    return math.prod(size[:-1]), math.prod(size[-1:])


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in ROUNDS:
        bits = (bits ^ ((bits >> shift) & ((1 << 32 - shift) - 1))) * factor
    return bits


def as_kernels_draw(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """Draws the keys that a call of `graph` would, and gives eager code inside the masks that they stand for."""
    name = next((node.args["keys"]["tensor"] for node in graph.nodes if op_of(node) == "keep_mask"), None)
    if name is None:
        return contextlib.nullcontext()
    size = next(r.shape for node in graph.nodes for r in node.results if r and r.name == name)
    keys = torch.randint(*KEY_RANGE, (int(size[0]), 2), dtype=torch.int32, device=graph.device)
    return with_masks(lambda index, tensor, p: keep_mask(keys, index, tensor.shape, p))


def rewrite_dropout(graph: fx.Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=aten.native_dropout.default)
    calls = [call for call in calls if draws_a_mask(call.args[0].meta["val"], *call.args[1:])]
    if calls:
        keys = _keys(graph, len(calls), calls[0])
        for index, call in enumerate(calls):
            _replace_dropout(call, keys, index)
    for call in graph.find_nodes(op="call_function", target=aten.native_dropout_backward.default):
        replace(call, _scaled(Editor(call), *call.args))


def _keys(graph: fx.Graph, count: int, first: fx.Node) -> fx.Node:
    device = first.meta["val"][0].device
    keys = Editor(first)(aten.randint.low, *KEY_RANGE, [count, 2], dtype=torch.int32, device=device)
    graph.find_nodes(op="placeholder")[-1].append(keys)
    return saved(keys)


def _replace_dropout(call: Any, keys: fx.Node, index: int) -> None:
    (x, p, _), emit = call.args, Editor(call)
    mask = recomputed(emit(torch.ops.fusewright.keep_mask.default, keys, index, emit.shape_of(x), p))
    results = _scaled(emit, x, mask, 1 / (1 - p)), mask
    for picked in list(call.users):
        replace(picked, results[picked.args[1]])
    call.graph.erase_node(call)


def _scaled(emit: Editor, x: Any, mask: Any, scale: Any) -> fx.Node:
    """Multiplies, as eager does, so a NaN that is dropped is still a NaN."""
    return emit(aten.mul.Tensor, emit(aten.mul.Tensor, x, mask), scale)
