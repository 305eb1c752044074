"""Finds the values whose last bit matters, because a later operator turns a rounding error into a jump."""

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.expr import HALVES, KINDS

_JUMPS = frozenset({"floor", "ceil", "trunc", "round", "sign", "fmod", "remainder"})


def observed(graph: Graph, operands: dict[str, list[str]]) -> set[str]:
    """The names of the values that such an operator depends on. `operands` gives those that each value is made of."""
    dtypes = {given.value.name: given.value.dtype for given in graph.inputs}
    dtypes |= {result.name: result.dtype for node in graph.nodes for result in node.results if result}
    used = {*graph.outputs, *graph.updates.values(), *(name for names in operands.values() for name in names)}
    found: set[str] = set()
    for node in reversed(graph.nodes):
        for result in node.results:
            if not result or result.name not in used:
                continue
            if _jumps(node):
                found.add(result.name)
            if result.name in found or KINDS.get(result.dtype) != "f32":
                found.update(name for name in operands[result.name] if KINDS.get(dtypes[name]) == "f32")
            elif result.dtype not in HALVES:
                # A wider type shows the bits that a half type has lost.
                found.update(name for name in operands[result.name] if dtypes[name] in HALVES)
    return found


def _jumps(node: Node) -> bool:
    return node.op.split(".")[1] in _JUMPS or bool(node.args.get("rounding_mode"))
