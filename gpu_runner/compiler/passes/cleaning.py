"""Removes repeated and unread operators from a graph, and the empty parts of a `cat`."""

from functools import partial
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Value
from agent_runtime.contracts.schedule import SDPA
from gpu_runner.compiler.ir.expr import KINDS
from gpu_runner.compiler.lowering.nodes import is_tensor, map_leaves, op_of, tensors_of
from gpu_runner.compiler.lowering.ops import LIBRARY, LOWERINGS, gathers, scatters


def cleaned(graph: Graph) -> Graph:
    values = {given.value.name: given.value for given in graph.inputs}
    returned = {*graph.outputs, *graph.updates.values()}
    seen: dict[str, Node] = {}
    renamed: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        values.update({result.name: result for result in node.results if result})
        if not renamed.keys().isdisjoint(tensors_of(node)):
            args = {name: map_leaves(arg, partial(_renamed, renamed)) for name, arg in node.args.items()}
            node = node.model_copy(update={"args": args})
        if node.op == "aten.cat.default":
            node = _without_empty_parts(node, values)
        # repr tells 1 from 1.0 and from True, and -0.0 from 0.0.
        first = seen.setdefault(repr((node.op, node.args, _types(node))), node) if _is_pure(node) else node
        if first is node or any(result and result.name in returned for result in node.results):
            nodes.append(node)
        else:
            renamed |= {
                own.name: kept.name for own, kept in zip(node.results, first.results, strict=True) if own and kept
            }
    return graph.model_copy(update={"nodes": _live(nodes, returned), "variants": tuple(map(cleaned, graph.variants))})


def _renamed(names: dict[str, str], leaf: Any) -> Any:
    return {"tensor": names.get(leaf["tensor"], leaf["tensor"])} if is_tensor(leaf) else leaf


def _types(node: Node) -> list[object]:
    return [result and (result.dtype, result.shape, result.device) for result in node.results]


def _is_pure(node: Node) -> bool:
    """An operator that the compiler does not know may draw random numbers, or have other effects."""
    name = op_of(node)
    is_known = node.op.startswith("aten.") and (name in LOWERINGS or name in LIBRARY or name == SDPA)
    is_ours = all(result.dtype in KINDS and not result.device for result in node.results if result)
    return is_known and is_ours and bool(node.results) and not node.args.get("dropout_p")


def _live(nodes: list[Node], returned: set[str]) -> tuple[Node, ...]:
    wanted, live = set(returned), []
    for node in reversed(nodes):
        may_raise = op_of(node) in gathers.OPS or op_of(node) in scatters.OPS
        if any(result and result.name in wanted for result in node.results) or may_raise or not _is_pure(node):
            wanted.update(tensors_of(node))
            live.append(node)
    return tuple(reversed(live))


def _without_empty_parts(node: Node, values: dict[str, Value]) -> Node:
    """A cache starts as an empty tensor, which no nest can read."""
    (result,) = node.results
    parts = [part for part in node.args["tensors"] if 0 not in values[part["tensor"]].shape]
    if not (result and parts and _is_pure(node)):
        return node
    if len(parts) == 1 and values[parts[0]["tensor"]].dtype == result.dtype:
        args = {"self": parts[0], "memory_format": {"torch": "contiguous_format"}}
        return node.model_copy(update={"op": "aten.clone.default", "args": args, "keywords": ("memory_format",)})
    # An empty part still has a say in the result's dtype, which PyTorch would need if it had to run the rest.
    is_alike = all(values[part["tensor"]].dtype in KINDS for part in parts)
    return node.model_copy(update={"args": node.args | {"tensors": parts}}) if is_alike else node
