"""Prints a graph's nodes as Python that needs only `torch` and `aten`."""

from collections.abc import Mapping
from typing import Any

from agent_runtime.contracts.graph import Node
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.lowering.nodes import op_of


def statement(node: Node, names: Mapping[str, str], device: str) -> str:
    """`names` has the variable of each value, and `device` is the code for the device. Raises `NoKernelError`."""

    def literal(argument: Any) -> str:
        match argument:
            case list():
                return f"[{', '.join(map(literal, argument))}]"
            case {"tensor": name}:
                return names[name]
            case {"size": size}:
                return str(size)
            case {"float": text}:
                return f'float("{text}")'
            case {"torch": name}:
                return f"torch.{name}"
            case {"device": _}:
                return device
        return repr(argument)

    if not node.op.startswith("aten.") or op_of(node).startswith("as_strided"):
        raise NoKernelError(f"it calls {node.op}, which a problem file cannot")
    args = [f"{name}={literal(arg)}" if name in node.keywords else literal(arg) for name, arg in node.args.items()]
    # The inputs are contiguous here, so a view that was possible in the graph may need a copy.
    operator = "aten.reshape" if node.op in ("aten.view.default", "aten._unsafe_view.default") else node.op
    results = ", ".join(names[result.name] if result else "_" for result in node.results)
    return (
        f"{f'[{results}]' if node.returns_many else results} = {operator.removesuffix('.default')}({', '.join(args)})"
    )
