"""Gives the generator's kernel in the form that an LLM writes, so that it can edit the kernel and not start afresh."""

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Prepared
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import InputError
from gpu_runner.compiler import BACKENDS, compile_graph
from gpu_runner.problem.frameworks import FRAMEWORKS


def editable(prepared: Prepared, graph: Graph, schedule: Schedule) -> str:
    """Returns code that `assemble` makes into the generator's kernel for this schedule. If the generator has no kernel
    for the problem, it raises an `InputError` that says why."""
    problem = prepared.problem
    if problem.framework in FRAMEWORKS:
        raise InputError(f"the generator reads PyTorch, and this problem is written in {problem.framework}")
    if prepared.dsl not in BACKENDS:
        raise InputError(f"the generator writes {' and '.join(BACKENDS)}, and this kernel must be in {prepared.dsl}")
    if not (graph.outputs or graph.updates):
        raise InputError("the generator has no kernel for this problem, since its graph could not be exported")
    if graph.trains and not graph.training:
        raise InputError("the generator has no kernel for this problem, since its backward pass could not be exported")
    return compile_graph(graph, prepared.dsl, schedule.model_copy(update={"holds": problem.freeze})).draft
