"""Puts kept kernels into a graph that is already compiled. PyTorch's cache holds only the compiler's own version, so
a kernel that was removed, or is no longer allowed, cannot come back from there."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily

from agent_runtime.contracts.graph import Graph, Value
from agent_runtime.errors import NoKernelError
from fusewright.backend.executable import Executable
from fusewright.backend.kept.choosing import Uses, choose, obstacle, patterns_of, shares_work
from fusewright.backend.kept.kept_call import KeptCall
from fusewright.backend.kept.matching import Flow, Match, Pattern
from fusewright.backend.kept.replacing import Piece, with_call
from fusewright.backend.kept_places import FORWARD
from fusewright.backend.options import Options
from gpu_runner.compiler import compile_graph
from orchestrator.storage.kernel_store import Kept

_Site = tuple[KeptCall, list[Value]]


def adopt(executable: Executable, inputs: Sequence[Any], kernels: list[Kept], options: Options, uses: Uses) -> None:
    """Has the executable call each forward-only kernel wherever it may."""
    graph = Graph.model_validate_json(executable.graph_json)
    target, sites = Flow(graph), list[_Site]()

    def take(kept: Kept, pattern: Pattern, match: Match) -> None:
        nonlocal graph
        if executable.role != "inference" and shares_work(match, target):
            raise NoKernelError("training needs more of that part than its results; --backward makes a kernel for that")
        given = [value for _, value in match.inputs]
        piece = Piece(match.nodes, given, [], [value for _, value in match.outputs])
        place = uses.add(kept, pattern, match, [])
        try:
            graph = with_call(graph, piece, FORWARD, {"place": place})
        except NoKernelError:
            del uses.calls[place]
            raise
        sites.append((uses.calls[place], given))

    choose([kept for kept in kernels if not kept.receipt.backward], target, options, uses, take)
    if not sites:
        return
    with unset_fake_temporarily():
        source = replace(compile_graph(graph, executable.dsl, executable.schedule), tuned=executable.tuned).function()
    # Nothing has shown that a model's kernel can be captured in a CUDA graph.
    changed = replace(executable, source=source, graph_json=graph.model_dump_json(), cudagraphs=False)
    changed.post_compile(inputs)
    vars(changed.module)["OutOfRangeError"] = executable.module.OutOfRangeError  # Callers catch one class.
    changed.run = _either(changed.run, executable.run, graph, sites)
    changed.plain = copy.copy(executable)
    executable.prepare_for_serialization()
    vars(executable).update(vars(changed))


def mention_training_kernels(executable: Executable, kernels: list[Kept], options: Options, uses: Uses) -> None:
    """Says which kernels that train would serve the graph, in a call that cannot use them."""
    if not (trainers := [kept for kept in kernels if kept.receipt.backward]):
        return
    target, trains = Flow(Graph.model_validate_json(executable.graph_json)), executable.role == "forward"
    for kept in trainers:
        for pattern in patterns_of(kept, as_partitioned=trains):
            matches = (match for ways in pattern.matches(target) for match in ways if match.sizes_agree)
            if match := next(matches, None):
                reason = obstacle(kept, pattern.flow.graph, match, target, options) if trains else ""
                uses.pass_over(kept, reason or "it was verified with --backward, and this call needs no gradients")


def _either(ours: Callable[..., Any], plain: Callable[..., Any], graph: Graph, sites: list[_Site]) -> Any:
    """Returns a function that runs the compiler's own version of the graph for a call that no kept kernel serves."""
    formulas = [(symbol.name, compile(str(symbol.formula), "a size", "eval")) for symbol in graph.symbols]

    @functools.lru_cache(256)
    def outlook(sizes: tuple[tuple[str, int], ...]) -> list[tuple[KeptCall, list[Any], bool]]:
        # The texts are the compiler's own.
        shapes = [[tuple(eval(str(n), dict(sizes)) for n in value.shape) for value in given] for _, given in sites]
        return [(call, own, call.binding.serves(own)) for (call, _), own in zip(sites, shapes, strict=True)]

    def run(args: Sequence[Any]) -> Any:
        scope: dict[str, Any] = {"args": args, "math": math}
        for name, formula in formulas:
            scope[name] = eval(formula, scope)
        found = outlook(tuple((name, scope[name]) for name, _ in formulas))
        if any(is_served and not call.fault for call, _, is_served in found):
            return ours(args)
        for call, shapes, _ in found:
            call.decline(shapes)
        return plain(args)

    return run
