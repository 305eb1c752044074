"""Finds the first kernel of a graph whose result differs from what PyTorch makes of the same operators."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agent_runtime.contracts.graph import Graph
from fusewright.backend.executable import Executable
from fusewright.backend.stepping import Step, Stepper
from gpu_runner.compiler.lowering.nodes import map_leaves, tensors_of
from gpu_runner.compiler.passes.layouts import TURNED
from gpu_runner.problem.cases import copied
from gpu_runner.problem.loading import describe
from gpu_runner.verify.tolerance import compare, expect


def first_wrong_kernel(executable: Executable, args: Sequence[Any]) -> str:
    """Returns a sentence that names the kernel. `args` are those of Dynamo's graph, and may be updated."""
    if executable.positions is None:
        return "Its inputs overlap or are subclasses, so its kernels were not checked one by one"
    try:
        step = _first_wrong(executable, [args[k] for k in executable.positions])
    except Exception as error:  # noqa: BLE001  The graph goes to PyTorch whatever this finds.
        return f"Checking its kernels one by one failed: {describe(error, alone=False)}"
    if not step:
        return "No kernel differs from the ATen operators that it stands for, so those may differ from eager's"
    what = step.work.summary() if hasattr(step.work, "summary") else "PyTorch runs it."
    lines = ", ".join(f"{Path(file).name}:{line}" for file, line in step.lines[-4:])
    return f"The first wrong kernel is {step.kernel}, from {lines or 'no known line'} ({what.removesuffix('.')})"


def _first_wrong(executable: Executable, args: list[Any]) -> Step | None:
    """Rounding errors grow along a graph, so a gross error comes before any that is only just out of tolerance."""
    stepper, slightly = Stepper(executable), None
    values, known = stepper.values, dict[str, Tensor]()
    own = [copied(arg) if k in executable.updated else arg for k, arg in enumerate(args)]
    turned = {buffer for buffer, name in values.items() if name.endswith(TURNED)}
    values = {buffer: name.removesuffix(TURNED) for buffer, name in values.items()}
    orders = {buffer: order for buffer, (_, order) in stepper.program.turned.items()}
    values |= {buffer: name for buffer, (name, _) in stepper.program.turned.items()}
    wanted = {values.get(buffer.name) for step in stepper.steps for buffer in step.work.writes}
    wanted &= {result.name for node in executable.graph.nodes for result in node.results if result}
    reference = values_of(executable.graph, own, wanted)
    for step, written in zip(stepper.steps, stepper.run(args), strict=False):
        for buffer in (buffer for buffer in written if values.get(buffer) in wanted):
            name, found = values[buffer], written[buffer].movedim(-1, 1) if buffer in turned else written[buffer]
            while name not in known:
                known.update([next(reference)])
            right = known.pop(name).permute(orders[buffer]) if buffer in orders else known.pop(name)
            if right.shape == found.shape:
                expected = expect(name, right, right, right)
                if compare(found, expected, stress=True).mismatch:
                    return step
                slightly = slightly or (step if compare(found, expected, stress=False).mismatch else None)
            wanted.discard(name)
    return slightly


def values_of(graph: Graph, args: Sequence[Any], wanted: Collection[str | None]) -> Iterator[tuple[str, Tensor]]:
    """Runs the graph in PyTorch, and yields the values that are `wanted`. Its texts are the compiler's own."""
    scope: dict[str, Any] = {"args": args, "math": math, "torch": torch}
    for symbol in graph.symbols:
        scope[symbol.name] = eval(str(symbol.formula), scope)
    live = {given.value.name: eval(given.access, scope) for given in graph.inputs}
    last = {name: k for k, node in enumerate(graph.nodes) for name in tensors_of(node)}

    def decoded(leaf: Any) -> Any:
        match leaf:
            case {"tensor": name}:
                return live[name]
            case {"size": size}:
                return eval(size, scope)
            case {"float": text}:
                return float(text)
            case {"torch": name}:
                return getattr(torch, name)
            case {"device": name}:
                return torch.device(name)
        return leaf

    for k, node in enumerate(graph.nodes):
        given = {name: map_leaves(arg, decoded) for name, arg in node.args.items()}
        keywords = {name: given.pop(name) for name in node.keywords}
        operator: Any = functools.reduce(getattr, node.op.split("."), torch.ops)
        made = operator(*given.values(), **keywords)
        for result, tensor in zip(node.results, (made or ()) if node.returns_many else [made], strict=False):
            if result:
                live[result.name] = tensor
                if result.name in wanted:
                    yield result.name, tensor
        for name in {name for name in tensors_of(node) if last[name] == k}:
            del live[name]
