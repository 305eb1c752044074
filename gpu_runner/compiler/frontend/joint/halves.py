"""Encodes the forward and the backward half of a joint graph in the terms of an export: its inputs and its symbols."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from agent_runtime.contracts.graph import Alias, Graph, Input, Node, Training
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.aten import AtenEncoder, Origin, memory_of, order_of
from gpu_runner.compiler.frontend.encode import ExportedNodes
from gpu_runner.compiler.frontend.joint.tracing import Halves
from gpu_runner.compiler.frontend.joint.unused import with_unused_outputs_masked
from gpu_runner.compiler.frontend.sizes.exported import ExportedSymbols
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.compiler.frontend.training.editing import Editor
from gpu_runner.compiler.frontend.training.floats import with_floats_as_tensors

aten = torch.ops.aten


class _Half(ExportedNodes, AtenEncoder):
    symbols: ExportedSymbols

    def __init__(
        self, module: fx.GraphModule, device: str, symbols: ExportedSymbols, names: dict[fx.Node, str]
    ) -> None:
        """`names` has those of the inputs that the export knows."""
        with_floats_as_tensors(module.graph, lambda number: _varies(number, symbols))
        super().__init__(module, device, [Origin(node.name) for node in _placeholders(module)])
        self.symbols, self.names = symbols, self.names | names

    def _name(self, node: Any) -> str:
        """An export's inputs have names such as `add`, which a node here may have too."""
        return self.names.get(node) or f"{super()._name(node)}:"

    def _node(self, node: fx.Node) -> Node | None:
        if not (encoded := super()._node(node)):
            return None
        results = tuple(r and r.model_copy(update={"name": f"{r.name}:"}) for r in encoded.results)
        return encoded.model_copy(update={"results": results})


def with_halves(
    fields: dict[str, Any], halves: Halves, primals: Sequence[str], symbols: ExportedSymbols
) -> dict[str, Any]:
    """Puts the forward half in place of an export's operators, and adds the backward half. `primals` names the traced
    function's arguments. Any that is not among the export's inputs only stands for a number."""
    forward, backward, results, tangents = halves
    inputs: dict[str, Input] = {given.value.name: given for given in fields["inputs"]}
    names = dict(zip(_placeholders(forward), primals, strict=True))
    fakes = [node.meta["val"] for node in names]
    device = next((fake.device.type for fake in fakes if fake.device.type != "cpu"), "cpu")
    count = len(results.outputs) + len(results.updates) + len(results.assignments)
    returned, saved = _outputs(forward)[:count], _saved(halves, count)

    orders = {k: fields["orders"].get(own, tuple(range(_rank(returned[k])))) for own, k in results.outputs.items()}
    exposed = sorted([*results.outputs.values(), *results.assignments.values()])
    updated = {node for node, name in names.items() if name in {*results.updates, *results.assignments}}
    saved = {node: _copy(value) if value in updated else value for node, value in saved.items()}
    taken = set(map(memory_of, names))
    for k in exposed:
        # The backward graph expects the traced layout, and the caller eager's.
        is_turned = k in orders and returned[k] in saved.values() and orders[k] != order_of(returned[k].meta["val"])
        if is_turned or memory_of(returned[k]) in taken:
            returned[k] = _copy(returned[k])
        taken.add(memory_of(returned[k]))
    computed = list(dict.fromkeys(value for value in saved.values() if value not in names))
    _set_outputs(forward, [*(returned[k] for k in exposed), *computed])
    encoder = _Half(forward, device, symbols, names)
    first = encoder.graph({place: orders[k] for place, k in enumerate(exposed) if k in orders})
    positions = _positions(first)
    position_of = dict(zip(exposed, positions, strict=False))
    sources: dict[fx.Node, str | int] = {**names, **dict(zip(computed, positions[len(exposed) :], strict=True))}

    gradients = {name: node for name, node in zip(primals, _outputs(backward), strict=True) if node is not None}
    _set_outputs(backward, list(gradients.values()))
    known = {node: names[value] for node, value in saved.items() if value in names}
    upstream = {node: position_of[tangents[node.name]] for node in _placeholders(backward) if node.name in tangents}
    reader = _Half(backward, device, symbols, known | {node: f"grad:{k}" for node, k in upstream.items()})
    # Autograd would copy a parameter's gradient into the parameter's layout.
    layouts = {name: order_of(node.meta["val"]) for node, name in names.items() if name in gradients}
    weights = {
        k: order for k, name in enumerate(gradients) if not inputs[name].is_argument and (order := layouts[name])
    }
    second = reader.graph(weights)
    if first.updates or second.updates:
        raise NoKernelError("its backward pass updates an input in place, which a kernel cannot do")
    kept = {reader._name(node): sources[value] for node, value in saved.items()}
    upstreams = {reader._name(node): k for node, k in upstream.items()}
    own = [
        given.model_copy(update={"is_argument": given.is_argument and given.value.name not in inputs})
        for given in second.inputs
        if given.value.name in kept | upstreams or not given.access.startswith("args[")
    ]
    training = Training(
        results=tuple(position_of.values()),
        assignments={name: position_of[k] for name, k in results.assignments.items()},
        saved=kept,
        exported_nodes=fields["nodes"],
        exported_outputs=fields["outputs"],
        upstream=upstreams,
        gradients=dict(zip(gradients, _positions(second), strict=True)),
        backward=second.model_copy(update={"inputs": tuple(own), "symbols": (), "owns_inputs": True}),
    )
    symbols.require_guards(fakes[0].fake_mode.shape_env)
    return fields | {
        "symbols": tuple(symbols.found),
        "size_conditions": tuple(dict.fromkeys(symbols.conditions)),
        "inputs": (*inputs.values(), *(given for given in first.inputs if not given.access.startswith("args["))),
        "nodes": first.nodes,
        "outputs": first.outputs,
        "returns": _returns(fields, halves, position_of),
        "aliases": first.aliases,
        "orders": first.orders,
        "updates": {name: encoder._name(returned[k]) for name, k in results.updates.items()},
        "training": with_unused_outputs_masked(training),
    }


def _saved(halves: Halves, count: int) -> dict[fx.Node, fx.Node]:
    """Maps the backward graph's inputs to the forward graph's nodes. A kernel knows every size without saving any."""
    given = [node for node in _placeholders(halves.backward) if _is_tensor(node) and node.name not in halves.tangents]
    pairs = zip(given, filter(_is_tensor, _outputs(halves.forward)[count:]), strict=True)
    sizes = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)
    return {node: value for node, value in pairs if any(user.target not in sizes for user in node.users)}


def _returns(fields: dict[str, Any], halves: Halves, position_of: dict[int, int]) -> str:
    """Rewrites what `forward` returns. Views are taken outside the kernel's Function, where autograd can see them."""
    accesses = {given.value.name: given.access.replace("{", "{{").replace("}", "}}") for given in fields["inputs"]}
    dtypes = {v.name: v.dtype for v in (*(i.value for i in fields["inputs"]), *_values(fields["nodes"]))}

    def printed(k: int) -> str:
        if k in halves.results.outputs:
            return f"{{{position_of[halves.results.outputs[k]]}}}"
        alias: Alias = fields["aliases"][k]
        base = printed(alias.base) if isinstance(alias.base, int) else accesses[alias.base]
        text = f"{base}.detach()" if k in halves.results.detached else base
        if not alias.is_base:
            shape, strides = (f"[{', '.join(map(str, sizes))}]" for sizes in (alias.shape, alias.strides))
            text += f".as_strided({shape}, {strides}, {base}.storage_offset() + {alias.offset})"
        dtype = dtypes[fields["outputs"][alias.base] if isinstance(alias.base, int) else alias.base]
        return text if dtype == alias.dtype else f"{text}.view(torch.{alias.dtype})"

    return re.sub(r"\{\{|\}\}|\{(\d+)\}", lambda m: printed(int(m[1])) if m[1] else m[0], fields["returns"])


def _values(nodes: Sequence[Node]) -> list[Any]:
    return [result for node in nodes for result in node.results if result]


def _positions(graph: Graph) -> list[int]:
    """Returns where each of an FX graph's results is among the encoded graph's outputs."""
    return [int(k) for k in re.findall(r"\{(\d+)\}", graph.returns)]


def _placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def _outputs(module: fx.GraphModule) -> list[Any]:
    results: Any = module.graph.output_node().args[0]
    return list(results)


def _set_outputs(module: fx.GraphModule, results: list[fx.Node]) -> None:
    module.graph.output_node().args = (tuple(results),)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _rank(node: fx.Node) -> int:
    return int(node.meta["val"].dim())


def _copy(node: fx.Node) -> fx.Node:
    return Editor(node.graph.output_node())(aten.clone.default, node)


def _varies(number: torch.SymFloat, symbols: ExportedSymbols) -> bool:
    try:
        symbols.constant(number)
    except UnknownSizeError:
        return True
    return False
