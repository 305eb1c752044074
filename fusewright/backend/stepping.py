"""Runs a compiled graph one step at a time, and says which of the user's lines each step computes."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from agent_runtime.contracts.graph import Node
from fusewright.backend.executable import Executable, load_function
from fusewright.backend.kept_places import BACKWARD, FORWARD
from gpu_runner.compiler.backends.base import Run
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.lowering.nodes import tensors_of
from gpu_runner.compiler.passes.fuse import ExternCall

KEPT = "kept_"
"""The name of a kept kernel's step starts with this, and goes on with its id."""


class Step(NamedTuple):
    work: Nest | ExternCall
    kernel: str
    """The kernel's name, which equal kernels share, or the operator that PyTorch runs."""
    nodes: list[Node]
    """The operators that it computes, in the graph's order."""

    @property
    def lines(self) -> list[tuple[str, int]]:
        return list(dict.fromkeys((node.file, node.line) for node in self.nodes if node.file and node.line))


class Stepper:
    def __init__(self, executable: Executable) -> None:
        self.compiled = executable.compiled
        self.program = program = self.compiled.program
        outputs = zip(program.outputs, program.graph.outputs, strict=True)
        self.values = {view.buffer.name: name for view, name in outputs} | dict(program.values)
        """The name of the graph's value that each buffer holds."""

    @cached_property
    def steps(self) -> list[Step]:
        """The steps of each call, which leaves out those that only prepare frozen weights."""
        program = self.program
        makers = {result.name: k for k, node in enumerate(program.graph.nodes) for result in node.results if result}
        values = self.values | {buffer: name for buffer, (name, _) in program.turned.items()}
        stored = {values.get(buffer.name) for step in program.steps for buffer in step.writes}
        steps: list[Step] = []
        for work in reversed(program.steps[program.frozen :]):
            pending, found = [values[b.name] for b in work.writes if b.name in values], set[int]()
            while pending:
                if (k := makers.get(pending.pop())) is not None and k not in found:
                    found.add(k)
                    pending += [name for name in tensors_of(program.graph.nodes[k]) if name not in stored]
            nodes = [program.graph.nodes[k] for k in sorted(found)]
            if isinstance(work, ExternCall):
                steps.append(Step(work, _name_of(work.node), [work.node]))
                continue
            # A partial result is none of the graph's values, so it takes the lines of the step that finishes it.
            readers = (later.nodes for later in reversed(steps) if set(later.work.reads) & set(work.writes))
            steps.append(Step(work, f"nest_{self.compiled.identify(work)}", nodes or next(readers, [])))
        return steps[::-1]

    def code_of(self, nest: Nest) -> str:
        run = Run((self.compiled.scheduled(nest),), frozenset(buffer.name for buffer in nest.writes))
        code = self.compiled.backend.render([run], self.compiled.schedule, False).kernels
        return code.partition('\n\nextern "C" int run')[0]

    @cached_property
    def _call(self) -> Any:
        return load_function(self.compiled.function(stepwise=True)).call

    def frozen_bytes(self, args: Sequence[Any]) -> dict[str, int]:
        """Returns the size of each tensor that is derived from frozen weights, which depends on their values."""
        return {name: tensor.nbytes for name, tensor in next(self._call(args)).items()}

    def run(self, args: Sequence[Any]) -> Iterator[dict[str, Tensor]]:
        """Prepares any frozen weights. Each `next` of the result then runs a step, and gives its buffers by name."""
        running: Iterator[dict[str, Tensor]] = self._call(args)
        next(running)
        return running


def _name_of(call: Node) -> str:
    return KEPT + call.args["place"].partition(":")[0] if call.op in (FORWARD, BACKWARD) else call.op
