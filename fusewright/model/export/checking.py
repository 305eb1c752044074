"""Checks the libraries of a packed model against the ATen operators of its graphs, by the back end's own rule.

It runs in a process of its own, whose environment has chosen the instruction set.
"""

import ctypes
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from agent_runtime.contracts.graph import Graph
from fusewright.backend.agreement import Agreement, Call, Generators
from fusewright.backend.diagnosis import values_of
from fusewright.backend.gradients import GradientAgreement
from fusewright.backend.kept.kept_call import KeptCall
from fusewright.backend.kept_places import places
from fusewright.backend.training_call import call_with_gradients
from fusewright.model.export.description import Description, Sketch
from fusewright.model.export.operators import SIGNATURES, Signature
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.problem.loading import describe

Half = Callable[[Sequence[Any]], Any]
_called: set[str] = set()


class _UndecidedError(Exception):
    """The graph's reference says nothing on the inputs that were drawn."""


class _Watched(ctypes.CDLL):
    """Notes that a library was called. A kernel that declined the call would otherwise pass for verified."""

    def __getitem__(self, name: str) -> Any:
        def note(result: Any, *_: Any) -> Any:
            _called.add(self._name)
            return result

        function = super().__getitem__(name)
        function.errcheck = note
        return function


def main(folder: Path, isa: str, names: Sequence[str]) -> None:
    """`folder` has the package and each graph's description. It gets a line of findings for each graph."""
    spec = importlib.util.spec_from_file_location("packed", (package := folder / "package") / "__init__.py")
    assert spec and spec.loader
    spec.loader.exec_module(sys.modules.setdefault("packed", importlib.util.module_from_spec(spec)))
    vars(ctypes)["CDLL"] = _Watched
    signatures = json.loads((package / SIGNATURES).read_text(encoding="utf-8"))["graphs"]
    for graph in (graph for graph in sys.modules["packed"]._kit.graphs if graph.name in names):
        _called.clear()
        try:
            description = Description.model_validate_json((folder / f"{graph.name}.json").read_bytes())
            finding = _judged(graph, description, signatures[graph.name])
        except _UndecidedError as error:
            finding = {"passed": None, "detail": str(error)}
        for call in _kept(graph).values():
            if call.fault and (package / f"kept_{call.name}" / "lib" / isa).exists():
                finding = {"passed": False, "detail": f"kept_{call.name} was switched off, because {call.fault}"}
        called = [Path(path).relative_to(package).as_posix() for path in _called if Path(path).is_relative_to(package)]
        with (folder / f"{isa}.jsonl").open("a", encoding="utf-8") as findings:
            print(json.dumps(finding | {"graph": graph.name, "called": called}), file=findings)
        graph.program.forget()


def _kept(graph: Any) -> dict[str, Any]:
    return {place: call for half in (graph.program, graph.backward) if half for place, call in half.kept.items()}


def _judged(graph: Any, description: Description, signatures: dict[str, Any]) -> dict[str, Any]:
    stand_ins = {place: KeptCall(own.name, own.source, own.binding_source) for place, own in _kept(graph).items()}
    for stand_in in stand_ins.values():
        stand_in.fault = "it is the reference"  # So it runs the operators that the kernel replaced.
    places.update(stand_ins)
    signature, generator = Signature(signatures["forward"]), torch.Generator().manual_seed(0)
    args: list[Any] = [each.drawn(generator) if isinstance(each, Sketch) else each for each in description.arguments]
    halves = [(lambda given: graph.program.module.call(list(given)), _in_pytorch(description.forward, signature))]
    if description.backward:
        last = Signature(signatures["backward"])
        halves.append((lambda given: graph.backward.module.call(given), _in_pytorch(description.backward, last)))
        gradients = last.returned(dict.fromkeys(range(len(last.outputs)), True), signature.scope(args))
        for arg, has_gradient in zip(args, gradients, strict=True):
            if has_gradient is True:
                arg.requires_grad_()
    ours, theirs = (functools.partial(_whole, graph.wiring, side) for side in zip(*halves, strict=True))
    torch.manual_seed(0)
    call = Call(args, signature.updated, Generators(args))
    # Both sides draw dropout's keys themselves, so the check need not lend eager any masks.
    nodes = tuple(node for node in description.forward.nodes if op_of(node) != "keep_mask")
    with torch.set_grad_enabled(bool(description.backward)):
        try:
            judge = GradientAgreement if description.backward else Agreement
            agreement = judge(_as_module(theirs), call, description.forward.model_copy(update={"nodes": nodes}))
        except Exception as error:
            raise _UndecidedError(f"PyTorch cannot run its operators on drawn inputs: {describe(error)}") from error
        call.generators.restore()
        try:
            results = agreement.run(ours, call.copied())
        except Exception as error:
            if "has no library for this CPU" in str(error):
                raise _UndecidedError("a kernel that it calls has no library for this instruction set") from error
            return {"passed": False, "detail": f"it fails where PyTorch does not: {describe(error)}"}
        if (comparison := agreement.compare(results)).mismatch:
            return {"passed": False, "detail": comparison.mismatch}
    floats = [each for each in results.values() if isinstance(each, Tensor) and each.is_floating_point()]
    if 2 * sum(int(each.float().isnan().sum()) for each in floats) > sum(each.numel() for each in floats):
        raise _UndecidedError("its results on drawn inputs are mostly NaN, in PyTorch too")
    what = "results and gradients" if description.backward else "results"
    return {"passed": True, "detail": f"its {what} on drawn inputs use {comparison.used:.0%} of the tolerance"}


def _whole(wiring: Any, halves: Sequence[Half], *args: Any) -> Any:
    return call_with_gradients(halves[0], halves[1], wiring, args) if len(halves) > 1 else halves[0](args)


def _in_pytorch(graph: Graph, signature: Signature) -> Half:
    """Returns a function like the graph's `call`, with the same layouts, that runs each operator in PyTorch."""

    def call(args: Sequence[Any]) -> list[Any]:
        scope = signature.scope(args)
        values = {given.value.name: eval(given.access, scope) for given in graph.inputs}
        targets = {name: values[name] for name in graph.updates}
        values |= dict(values_of(graph, args, {*graph.outputs, *graph.updates.values()}))
        computed = [
            torch.empty_like(empty, dtype=values[graph.outputs[j]].dtype).copy_(values[graph.outputs[j]])
            for j, empty in zip(signature.computed, signature.empty(scope, []), strict=True)
        ]
        for name, value in {name: values[new].clone() for name, new in graph.updates.items()}.items():
            targets[name].copy_(value)
        return signature.results(computed, scope)

    return call


def _as_module(function: Callable[..., Any]) -> fx.GraphModule:
    def reference(args: Sequence[Any]) -> Any:
        return function(*args)

    graph = fx.Graph()
    graph.output(graph.call_function(reference, (graph.placeholder("*args"),)))
    return fx.GraphModule(torch.nn.Module(), graph)
