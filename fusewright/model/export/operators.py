"""Makes each graph of a packed model a `torch.library` operator. Packages copy this, so it needs only torch.

`graph_1` is the whole graph, with its backward if it trains. It calls `graph_1_forward` and `graph_1_backward`, which
run the libraries. Those return only new tensors, as PyTorch requires, and the views of them are made outside.
"""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from .graphs import Graph, Program, call_with_gradients

SIGNATURES = "operators.json"
Scope = dict[str, Any]
_code = functools.cache(lambda text: compile(text, "a size", "eval"))


class Signature:
    """The arguments and results of a graph's `call`. Its sizes are formulas, whose texts are the compiler's own."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.symbols, self.returns, self.outputs = facts["symbols"], facts["returns"], facts["outputs"]
        self.inputs = {given["position"]: given for given in facts["inputs"]}
        self.updated = [k for k, given in self.inputs.items() if given["is_updated"]]
        self.read = [k for k in self.inputs if k not in self.updated]
        self.sizes = [k for k in range(facts["arguments"]) if k not in self.inputs]
        self.computed = [j for j, output in enumerate(self.outputs) if "base" not in output]

    def arguments(self, *groups: tuple[Sequence[int], Sequence[Any]]) -> list[Any]:
        """Merges groups of values, each of which comes with its positions."""
        placed = {k: value for positions, values in groups for k, value in zip(positions, values, strict=True)}
        return [placed[k] for k in range(len(placed))]

    def scope(self, args: Sequence[Any]) -> Scope:
        scope: Scope = {"args": args, "math": math, "torch": torch}
        for symbol in self.symbols:
            scope[symbol["name"]] = eval(_code(symbol["formula"]), scope)
        return scope

    def accepted(self, args: Sequence[Any], scope: Scope) -> list[Any]:
        """Returns the arguments in the layouts that the library reads. It checks nothing itself, so this raises."""
        for symbol in self.symbols:
            if not symbol["least"] <= scope[symbol["name"]] <= (symbol["most"] or math.inf):
                raise ValueError(f"the graph does not serve the sizes {[args[k] for k in self.sizes]}")
        laid_out = list(args)
        for place, (k, given) in enumerate(self.inputs.items()):
            tensor, (shape, strides) = args[k], _layout(given, scope)
            found, wanted = (tensor.dtype, list(tensor.shape), tensor.device.type), _dtype(given)
            if found != (wanted, shape, given["device"]):
                expected = f"tensor {place} must be {wanted}{shape} on {given['device']}"
                raise ValueError(f"{expected}, not {found[0]}{found[1]} on {found[2]}")
            if any(n > 1 and own != step for n, own, step in zip(shape, tensor.stride(), strides, strict=True)):
                if given["is_updated"] or 0 in strides:
                    raise ValueError(f"tensor {place} must have the strides {strides}, not {list(tensor.stride())}")
                laid_out[k] = tensor.new_empty_strided(shape, strides).copy_(tensor)
        written = [args[k].untyped_storage()._cdata for k in self.updated]
        if len(set(written)) < len(written) or any(args[k].untyped_storage()._cdata in written for k in self.read):
            raise ValueError("the graph updates a tensor that shares its memory with another")
        return laid_out

    def empty(self, scope: Scope, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns an empty tensor for each result that is not a view."""
        devices = {tensor.device.type: tensor.device for tensor in tensors}
        return [
            torch.empty_strided(
                *_layout(own, scope), dtype=_dtype(own), device=devices.get(own["device"], own["device"])
            )
            for own in map(self.outputs.__getitem__, self.computed)
        ]

    def results(self, computed: Sequence[Tensor], scope: Scope) -> list[Any]:
        """Returns what `call` does, from the results that are not views."""
        made = dict(zip(self.computed, computed, strict=True))
        for j, output in enumerate(self.outputs):
            if j not in made:
                base = scope["args"][output["base"]] if output["is_of_input"] else made[output["base"]]
                start = base.storage_offset() + _size(output["offset"], scope)
                view = base.as_strided(*_layout(output, scope), start)
                made[j] = view.view(_dtype(output)) if output["reinterprets"] else view
        return self.returned(made, scope)

    def returned(self, outputs: Mapping[int, Any], scope: Scope) -> list[Any]:
        text = self.returns.format(*(f"outputs[{j}]" for j in range(len(self.outputs))))
        return list(eval(_code(text), scope | {"outputs": outputs}))

    def computed_in(self, results: Sequence[Any], scope: Scope) -> list[Tensor]:
        """Undoes `results`. A tensor of which `call` returns only views is found through one of those."""
        names = self.returned({j: (j,) for j in range(len(self.outputs))}, scope)
        made = {name[0]: result for name, result in zip(names, results, strict=True) if isinstance(name, tuple)}
        for j, output in enumerate(self.outputs):
            if j in made and "base" in output and not output["is_of_input"] and output["base"] not in made:
                base, start = self.outputs[output["base"]], made[j].storage_offset() - _size(output["offset"], scope)
                made[output["base"]] = made[j].view(_dtype(base)).as_strided(*_layout(base, scope), start)
        return [made[j] for j in self.computed]


def _size(size: int | str, scope: Scope) -> Any:
    return eval(_code(size), scope) if isinstance(size, str) else size


def _layout(value: Mapping[str, Any], scope: Scope) -> tuple[list[Any], list[Any]]:
    return [_size(n, scope) for n in value["shape"]], [_size(step, scope) for step in value["strides"]]


def _dtype(value: Mapping[str, Any]) -> Any:
    return getattr(torch, value["dtype"])


def register(folder: Path, graphs: Sequence[Graph]) -> torch.library.Library:
    """Defines the operators, which last as long as the library that is returned."""
    listed = json.loads((folder / SIGNATURES).read_text(encoding="utf-8"))
    namespace = listed["namespace"]
    while any(hasattr(getattr(torch.ops, namespace), name) for name in listed["graphs"]):
        namespace += "_"  # Another build of this package is loaded, as `kernels` allows.
    library = torch.library.Library(namespace, "FRAGMENT")
    for graph in graphs:
        if listed["graphs"].get(graph.name, {}).get("schema"):
            _define_graph(library, graph, listed["graphs"][graph.name])
    return library


def _define_graph(library: torch.library.Library, graph: Graph, facts: Mapping[str, Any]) -> None:
    def admits(args: Sequence[Any]) -> bool:
        sizes = (args[k] for k in sorted(signature.sizes, key=graph.positions.__getitem__))
        named = {"L": {f"t{k}": size for k, size in enumerate(sizes)}}
        return not graph.guards or bool(eval(_code(graph.guards), dict(SYMPY_INTERP), named))

    def whole(tensors: Sequence[Tensor], sizes: Sequence[int] = ()) -> list[Tensor]:
        if (len(tensors), len(sizes)) != (len(signature.inputs), len(signature.sizes)):
            wanted = f"{len(signature.inputs)} tensors and {len(signature.sizes)} sizes"
            raise ValueError(f"{graph.name} takes {wanted}, not {len(tensors)} and {len(sizes)}")
        args = signature.arguments((list(signature.inputs), tensors), (signature.sizes, sizes))
        if backward and graph.wiring:
            results = call_with_gradients(forward, backward, graph.wiring, args)
        elif torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(f"{graph.name} has no backward, since it is not from a training step; use no_grad()")
        else:
            results = forward(args)
        return [result for result in results if isinstance(result, Tensor)]

    assert graph.program
    signature = Signature(facts["forward"])
    forward = _define_half(library, f"{graph.name}_forward", graph.program, signature, admits)
    backward = graph.backward and _define_half(
        library, f"{graph.name}_backward", graph.backward, Signature(facts["backward"]), lambda _: True
    )
    library.define(facts["schema"])
    library.impl(graph.name, whole, "CompositeImplicitAutograd")


def _define_half(
    library: torch.library.Library, name: str, program: Program, signature: Signature, admits: Callable[[Any], bool]
) -> Callable[[Sequence[Any]], list[Any]]:
    """Defines the operator that runs a program. Returns a function like its `call`, which goes through that."""
    groups = signature.read, signature.updated, signature.sizes

    def returning(tensors: Sequence[Tensor]) -> Any:
        return tuple(tensors) if len(tensors) > 1 else next(iter(tensors), None)

    def real(*given: Sequence[Any]) -> Any:
        scope = signature.scope(args := signature.arguments(*zip(groups, given, strict=True)))
        if not admits(args):
            raise ValueError(f"{name} does not serve the sizes {list(given[-1])}")
        gpu = next((tensor.device for tensor in (*given[0], *given[1]) if tensor.is_cuda), -1)
        with torch.no_grad(), torch._C._DisableAutocast(), torch.cuda.device(gpu):
            return returning(signature.computed_in(program.module.call(signature.accepted(args, scope)), scope))

    def fake(*given: Sequence[Any]) -> Any:
        scope = signature.scope(signature.arguments(*zip(groups, given, strict=True)))
        return returning(signature.empty(scope, [*given[0], *given[1]]))

    def call(args: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            made = operator(*([args[k] for k in group] for group in groups))
        computed = [made] if isinstance(made, Tensor) else made or ()
        if signature.updated:
            torch.autograd.graph.increment_version([args[k] for k in signature.updated])
        return signature.results(computed, signature.scope(args))

    written, returned = "(a!)" if signature.updated else "", ", ".join(["Tensor"] * len(signature.computed))
    schema = f"{name}(Tensor[] read, Tensor{written}[] updated, SymInt[] sizes) -> ({returned})"
    library.define(schema)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", fake, lib=library)
    operator = getattr(getattr(torch.ops, library.ns), name).default
    program.operator = call
    return call
