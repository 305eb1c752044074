"""The function that Dynamo calls with each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.exc import RestartAnalysis

from agent_runtime.errors import NoKernelError
from fusewright.backend.checking import CheckedGraph
from fusewright.backend.compiling import compile_dynamo_graph
from fusewright.backend.options import Options
from fusewright.backend.records import GraphRecord
from gpu_runner.problem.loading import describe


def fusewright(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one graph. If it cannot, the graph runs in PyTorch, with a warning that says why."""
    return compile_with(Options.of(mode, options), module, inputs)


def compile_with(options: Options, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    record = GraphRecord.of(module, options)
    try:
        run, record.executable = compile_dynamo_graph(module, inputs, options)
    except RestartAnalysis:  # Dynamo traces again, knowing more.
        raise
    except NoKernelError as error:
        record.leave_to_pytorch(str(error))
    except Exception as error:  # noqa: BLE001  A model that PyTorch can run must not fail because of the compiler.
        record.leave_to_pytorch(f"it could not be compiled: {describe(error, alone=False)}", error)
    else:
        return CheckedGraph(module, inputs, run, record).call
    return CheckedGraph(module, inputs, None, record).call
