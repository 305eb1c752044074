"""Finds the values whose last bit matters, because a later operator turns a rounding error into a jump."""

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.ir.expr import HALVES, KINDS
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of

_JUMPS = frozenset({"floor", "ceil", "trunc", "round", "sign", "fmod", "remainder", "copysign", "atan2"})


def observed(graph: Graph) -> set[str]:
    """Returns the names of the values that such an operator depends on."""
    dtypes = {given.value.name: given.value.dtype for given in graph.inputs}
    dtypes |= {result.name: result.dtype for node in graph.nodes for result in node.results if result}
    used = {*graph.outputs, *graph.updates.values(), *(t for n in graph.nodes if n.results for t in tensors_of(n))}
    found: set[str] = set()
    for node in reversed(graph.nodes):
        for result in node.results:
            if not result or result.name not in used:
                continue
            if op_of(node) in _JUMPS or node.args.get("rounding_mode"):
                found.add(result.name)
            if result.name in found or KINDS.get(result.dtype) != "f32":
                found.update(name for name in tensors_of(node) if KINDS.get(dtypes[name]) == "f32")
            elif result.dtype not in HALVES:
                # A wider type shows the bits that a half type has lost.
                found.update(name for name in tensors_of(node) if dtypes[name] in HALVES)
    return found
