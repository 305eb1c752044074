"""Adds operators to an FX graph, with the fake values and the tags that later stages read."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch.utils.checkpoint import CheckpointPolicy

_INHERITED = ("stack_trace", "from_node", "partitioner_tag", "recompute", "ac_graph_id", "custom")


class Editor:
    """Inserts calls before a node. They take its source line, its half of the graph and its checkpointed region."""

    def __init__(self, before: fx.Node) -> None:
        self._before = before
        self._fake_mode = detect_fake_mode([node.meta.get("val") for node in (before, *before.all_input_nodes)])

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        graph, known = self._before.graph, self._before.meta
        with graph.inserting_before(self._before):
            node = graph.call_function(op, args, kwargs)
        values, keywords = fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
        assert self._fake_mode
        with self._fake_mode, torch.no_grad(), torch._C._DisableAutocast():
            node.meta = {key: known[key] for key in _INHERITED if key in known} | {"val": op(*values, **keywords)}
        return node

    def shape_of(self, tensor: fx.Node) -> list[int | fx.Node]:
        sizes = enumerate(tensor.meta["val"].shape)
        return [size if isinstance(size, int) else self(torch.ops.aten.sym_size.int, tensor, k) for k, size in sizes]


def replace(old: fx.Node, new: fx.Node) -> None:
    """A new result also takes the old one's fake value, so that views of it are still known to be its views."""
    was, now = old.meta.get("val"), new.meta.get("val")
    is_fresh = not (new.users or new.op == "placeholder" or getattr(new.target, "is_view", False))
    if is_fresh and isinstance(was, Tensor) and isinstance(now, Tensor) and not was._is_view():
        new.meta["val"] = was
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def recomputed(node: fx.Node) -> fx.Node:
    """Has the backward graph compute this again, and never save it."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return node


def saved(node: fx.Node) -> fx.Node:
    """Forbids the backward graph to compute this again."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return node
