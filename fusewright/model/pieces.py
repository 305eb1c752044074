"""Finds the piece of a graph that a kernel computes, and puts a call of another kernel in its place."""

import contextlib
from collections.abc import Sequence

from agent_runtime.contracts.graph import Value
from agent_runtime.errors import NoKernelError
from fusewright.backend.executable import Executable
from fusewright.backend.kept.replacing import Piece, results_of, with_call
from fusewright.backend.kept_places import exportable
from fusewright.backend.stepping import Stepper
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.lowering.nodes import op_of, tensors_of, uses_of
from gpu_runner.compiler.lowering.ops import MOVES
from gpu_runner.compiler.passes.layouts import TURNED

MOST_OPERATORS = 100
_CALL = "agents.kernel.default"


class Cutter:
    """Cuts pieces from a graph as it was captured, before the compiler rewrote it."""

    def __init__(self, executable: Executable) -> None:
        self.graph, self._stepper = executable.graph, Stepper(executable)
        self._makers = {r.name: k for k, node in enumerate(self.graph.nodes) for r in node.results if r}
        self._values = {
            value.name: value for value in (*(i.value for i in self.graph.inputs), *results_of(self.graph.nodes))
        }
        self._weights = {given.value.name for given in self.graph.inputs if given.is_parameter and not given.strides}
        self._used, self._writers = uses_of(self.graph), self._find_writers()

    def pieces_of(self, kernel: str) -> list[Piece]:
        """Returns a piece for each call of a kernel. Raises `NoKernelError`."""
        return [self._piece(k) for k, step in enumerate(self._stepper.steps) if step.kernel == kernel]

    def inputs_of(self, kernel: str) -> list[Value]:
        with contextlib.suppress(NoKernelError):
            piece = self.pieces_of(kernel)[0]
            return [*piece.arguments, *piece.weights]
        return []

    def _find_writers(self) -> dict[str, int]:
        """Returns the step that writes each of the captured values that are in memory."""
        held, writers = self._stepper.values, dict[str, int]()
        for k, step in enumerate(self._stepper.steps):
            names = [held[buffer.name] for buffer in step.work.writes if buffer.name in held]
            writers |= dict.fromkeys(names or [result.name for result in results_of(step.nodes[-1:])], k)
        # A rewrite may store a value of its own, of which the captured ones are views.
        for node in self._stepper.program.graph.nodes:
            sources = tensors_of(node)
            if op_of(node) in MOVES and len(sources) == 1 and sources[0] in writers and sources[0] not in self._makers:
                for result in results_of([node]):
                    writers.setdefault(result.name, writers[sources[0]])
        captured = ((name.partition(TURNED)[0], k) for name, k in writers.items())
        return {name: k for name, k in captured if name in self._makers}

    def _piece(self, step: int) -> Piece:
        outputs = [name for name, writer in self._writers.items() if writer == step and name in self._used]
        if not outputs:
            raise NoKernelError("it computes only a partial result")
        if set(outputs) & set(self.graph.updates.values()):
            raise NoKernelError("it updates one of the graph's inputs in place")
        pending, found = list(outputs), set[int]()
        while pending:
            name = pending.pop()
            if self._writers.get(name, step) == step and (k := self._makers.get(name)) is not None and k not in found:
                found.add(k)
                pending += tensors_of(self.graph.nodes[k])
        if len(found) > MOST_OPERATORS:
            raise NoKernelError(f"it has {len(found)} operators, and a problem takes up to {MOST_OPERATORS}")
        nodes = [self.graph.nodes[k] for k in sorted(found)]
        given = dict.fromkeys(
            name for node in nodes for name in tensors_of(node) if self._makers.get(name) not in found
        )
        return Piece(
            nodes,
            arguments=[self._values[name] for name in given if name not in self._weights],
            weights=[self._values[name] for name in given if name in self._weights],
            outputs=[result for result in results_of(nodes) if result.name in outputs],
        )


def source_with(executable: Executable, pieces: Sequence[Piece]) -> str:
    """Compiles the graph again, with `_run_kernel(k, tensors)` in the place of the k-th piece."""
    graph = executable.graph
    for number, piece in enumerate(pieces):
        graph = with_call(graph, piece, _CALL, {"number": number})
    source = compile_graph(graph, executable.dsl, executable.schedule).function()
    return exportable(source).replace(f"torch.ops.{_CALL}(", "_run_kernel(")
