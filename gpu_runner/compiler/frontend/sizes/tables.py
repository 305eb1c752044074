"""Finds the arguments whose leading size counts the rows of a table, as that of RoPE's cosines does, and no batch."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from gpu_runner.problem.loading import tensors_in

_READS = {"index", "_unsafe_index", "index_select", "gather", "take", "embedding", "_embedding_bag", "select", "slice"}
_READS |= {"_embedding_bag_forward_only", "searchsorted"}
_WRITES = {"index_put", "index_copy", "index_add", "scatter", "scatter_add", "scatter_reduce"}
_WRITES |= {"slice_scatter", "select_scatter"}
_KEEP_ROWS = {"_to_copy", "clone", "copy", "cat", "repeat", "flip", "_assert_tensor_metadata", "_unsafe_view"}


def tables_in(program: ExportedProgram, count: int) -> set[int]:
    """Returns the positions of the tables among the first `count` tensor arguments.

    Rows are looked up in a table, or written to it, and its length shows in no result but the table itself. What is
    computed from the whole of it is computed element by element.
    """
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    given = [nodes[spec.arg.name] for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    tensors = [node.meta["val"] for node in given if isinstance(node.meta.get("val"), Tensor)][:count]
    updates = {*signature.user_inputs_to_mutate, *signature.buffers_to_mutate}
    results = [n for n in program.graph.output_node().all_input_nodes if n.name not in updates and n not in given]
    calls = [node for node in program.graph.nodes if node.op == "call_function" and tensors_in(node.meta.get("val"))]

    def is_table(rows: set[Any]) -> bool:
        users = [node for node in calls if any(rows & _symbols(operand) for operand in node.all_input_nodes)]
        return (
            not any(rows & _symbols(result) for result in results)
            and any(_looks_up(node, rows) for node in users)
            and all(_looks_up(node, rows) or _keeps_rows(node) for node in users)
        )

    return {k for k, tensor in enumerate(tensors) if (rows := _free(tensor.shape[:1])) and is_table(rows)}


def _looks_up(node: fx.Node, rows: set[Any]) -> bool:
    """Whether the node reads or writes some of the rows, at places that do not follow from their number."""
    table, *others = node.all_input_nodes
    if not rows & _symbols(table) or any(rows & _symbols(other) for other in others):
        return False
    if _name(node) in _WRITES:
        return bool(rows & _free([table.meta["val"].shape[axis] for axis in _written_axes(node)]))
    return _name(node) in _READS and not rows & _symbols(node)


def _written_axes(node: fx.Node) -> list[Any]:
    if _name(node) == "index_put":
        return [axis for axis, index in enumerate(node.args[1]) if index is not None]  # type: ignore[arg-type]
    place = 2 if _name(node).endswith("_scatter") else 1
    return [node.args[place] if len(node.args) > place else 0]


def _keeps_rows(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True  # It takes one of an operator's results.
    return node.target.is_view or torch.Tag.pointwise in node.target.tags or _name(node) in _KEEP_ROWS


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def _symbols(node: fx.Node) -> set[Any]:
    """Returns the symbols in a node's shapes, or in the size that it is."""
    value = node.meta.get("val")
    return _free([value, *(size for tensor in tensors_in(value) for size in tensor.shape)])


def _free(sizes: Any) -> set[Any]:
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}
