"""The function that Dynamo calls with each graph."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.exc import RestartAnalysis

from agent_runtime.errors import NoKernelError
from fusewright.backend.checking import CheckedGraph
from fusewright.backend.compiling import compile_dynamo_graph
from fusewright.backend.kept.choosing import Uses
from fusewright.backend.lifting import with_state_as_inputs
from fusewright.backend.options import Options
from fusewright.backend.records import GraphRecord
from fusewright.backend.splitting import evident_obstacles, name_of, split_around
from gpu_runner.compiler.frontend.aten import ObstacleError
from gpu_runner.problem.loading import describe


def fusewright(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one graph. If it cannot, the graph runs in PyTorch, with a warning that says why."""
    return compile_with(Options.of(mode, options), module, inputs)


def compile_with(options: Options, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    record = GraphRecord.of(module, options)
    try:
        return _compiled(module, inputs, record).call
    except RestartAnalysis:  # Dynamo traces again, knowing more.
        raise
    except NoKernelError as error:
        record.leave_to_pytorch(str(error))
    except Exception as error:  # noqa: BLE001  A model that PyTorch can run must not fail because of the compiler.
        record.leave_to_pytorch(f"it could not be compiled: {describe(error, alone=False)}", error)
    return CheckedGraph(module, inputs, None, record).call


def _compiled(module: fx.GraphModule, inputs: Sequence[Any], record: GraphRecord) -> CheckedGraph:
    if obstacles := evident_obstacles(module):
        return _in_pieces(module, inputs, record, obstacles)
    lifted, held = with_state_as_inputs(module)
    try:
        run, record.executable, record.backward = compile_dynamo_graph(
            lifted, [*inputs, *held], record.options, record.kept
        )
    except ObstacleError as error:
        record.kept = Uses()
        if not error.sources <= {node.name for node in module.graph.nodes if node.op.startswith("call_")}:
            raise
        return _in_pieces(module, inputs, record, error.sources)
    return CheckedGraph(lifted, [*inputs, *held], run, record, held)


def _in_pieces(
    module: fx.GraphModule, inputs: Sequence[Any], record: GraphRecord, obstacles: Collection[str | None]
) -> CheckedGraph:
    """The obstacles are library calls like any other, so there is no warning."""
    split = split_around(module, obstacles, functools.partial(compile_with, record.options))
    names = dict.fromkeys(name_of(node) for node in module.graph.nodes if node.name in obstacles)
    record.reason = f"it only calls {', '.join(names)}; the operators around that are compiled as graphs of their own"
    return CheckedGraph(split, inputs, None, record)
