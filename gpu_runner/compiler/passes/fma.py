"""Contracts a multiplication and the addition after it into one fused multiply-add, where that is safe.

Left to the GPU's compiler, the same value could be contracted in one loop and not in another. Then `x * scale - max`
would not be 0 at the max, and an argmax could miss its own maximum. So that is turned off, and the choice is made here,
once for the whole graph. The addend must be a number or an input, which no rounded copy of the product can be.
"""

from typing import Any

from agent_runtime.contracts.graph import Graph, Node
from gpu_runner.compiler.ir.expr import KINDS
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of, tensors_of, uses_of
from gpu_runner.compiler.lowering.ops import indexing
from gpu_runner.compiler.lowering.rounding import observed


def with_multiply_adds(graph: Graph) -> Graph:
    uses, exact = uses_of(graph), observed(graph)
    dtypes = {given.value.name: given.value.dtype for given in graph.inputs}
    given = set(dtypes)
    products: dict[str, Node] = {}
    nodes: list[Node] = []

    def is_given(argument: Any) -> bool:
        return argument["tensor"] in given if is_tensor(argument) else isinstance(argument, int | float)

    for node in graph.nodes:
        nodes.append(node)
        dtypes |= {result.name: result.dtype for result in node.results if result}
        if not node.op.startswith("aten.") or len(node.results) != 1 or not (result := node.results[0]):
            continue
        name, operands = op_of(node), tensors_of(node)
        if (name in indexing.OPS or name == "_to_copy") and given.issuperset(operands):
            given.add(result.name)
        # float16 is rounded after every operator, and so is whatever a comparison or a rounding depends on.
        is_free = result.dtype in ("float32", "bfloat16") and result.name not in exact and 0 not in result.shape
        if not is_free or any(dtypes[operand] not in KINDS for operand in operands):
            continue
        if name == "mul" and uses[result.name] == 1:
            products[result.name] = node
        if name not in ("add", "sub") or node.args["alpha"] != 1:
            continue
        for own, other in (("self", "other"), ("other", "self")):
            product = node.args[own]["tensor"] if is_tensor(node.args[own]) else ""
            if product in products and dtypes[product] == result.dtype and is_given(node.args[other]):
                negated = {"self": "addend", "other": "product"}[own] if name == "sub" else None
                args = products[product].args | {"addend": node.args[other], "negated": negated}
                nodes[-1] = node.model_copy(update={"op": "fusewright.multiply_add.default", "args": args})
                nodes.remove(products[product])
                break
    return graph.model_copy(update={"nodes": tuple(nodes)})
