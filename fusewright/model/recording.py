"""Compiles the graphs that a run of the model reaches, and keeps each in the form that an export needs."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from agent_runtime.errors import InputError
from agent_runtime.units import counted
from fusewright.backend.entry import compile_with
from fusewright.backend.executable import Executable
from fusewright.backend.kept_places import exportable
from fusewright.backend.options import Options
from fusewright.backend.records import GraphRecord, watching
from fusewright.model.copies import shallow_copy
from fusewright.model.export.description import description_of
from fusewright.model.export.differences import traits_of
from fusewright.model.export.folder import files_for
from fusewright.model.export.forwards import Kit, counts, restore, serving, sizes_of
from fusewright.model.export.graphs import DeclinedError, Graph, Outline, Program
from fusewright.model.training import FixedKeys, masks_are_fixed
from fusewright.model.workload import Forward, Workload, layers_of, wrapped


@dataclass(eq=False)
class Recorded:
    graph: Graph
    record: GraphRecord
    run: Callable[..., Any]
    """At first this is the back end's own function, which checks its first calls against eager."""
    exported: Callable[..., Any]
    reason: str = ""
    """Why the graph is left to PyTorch, if it is."""
    calls: int = 0
    """Its calls in the run that it was compiled for."""


class Recording(Kit):
    """A kit that has the back end compile any graph that it lacks. `model` is a copy of the original that uses it."""

    is_being_made = True

    def __init__(
        self, original: nn.Module, workload: Workload, options: Options, progress: Callable[[str], None]
    ) -> None:
        super().__init__(*_survey(original, workload), [], trains=bool(workload.state))
        self.options, self.recorded, self._progress = options, list[Recorded](), progress
        self.model = self.apply(shallow_copy(original))

    def unknown(self, eager: fx.GraphModule, outline: Outline, inputs: Sequence[Any]) -> Callable[..., Any]:
        name, started = f"graph_{len(self.recorded) + 1}", time.monotonic()
        traits = traits_of(eager)
        if self.is_being_made:
            operators = sum(node.op.startswith("call_") for node in eager.graph.nodes)
            self._progress(f"compiling {name}, which has {counted(operators, 'operator')}")
        run = compile_with(self.options, eager, inputs)
        record: GraphRecord = run.__self__.record  # type: ignore[attr-defined]
        record.owners.add(self.model)
        if not self.is_being_made:
            return serving(None, eager, functools.partial(_unless_left_to_pytorch, record, run))
        graph, executable = Graph(name, outline.digest, outline.guards(), traits=traits), record.executable
        if executable:
            self._progress(f"checking {name} at {record.place}, which took {time.monotonic() - started:.1f} s to build")
        is_wired = not record.backward or record.backward.wiring
        if executable and executable.positions is not None and {*executable.positions} <= {*outline.order} and is_wired:
            places = {position: k for k, position in enumerate(outline.order)}
            graph.positions = [places[position] for position in executable.positions]
            graph.updated = [graph.positions[k] for k in executable.updated]
            graph.program, graph.has_dropout = (
                _program(executable, record),
                "fusewright.keep_mask" in executable.graph_json,
            )
            graph.describe = functools.partial(description_of, record)
            if record.backward:
                graph.backward, graph.wiring = _program(record.backward, record), record.backward.wiring
        recorded = Recorded(graph, record, run, graph.bound(eager, outline, inputs))
        self.recorded.append(recorded)
        self.graphs.append(graph)

        def call(*args: Any) -> Any:
            with FixedKeys() if masks_are_fixed.get() else contextlib.nullcontext():  # type: ignore[no-untyped-call]
                return recorded.run(*args)

        return serving(graph, eager, call)

    def capture(self, workload: Workload) -> None:
        """Compiles and checks the graphs of a run, and then switches them to the code that an export runs."""
        known = len(self.recorded)
        workload(self.model)
        with watching() as called:
            workload(self.model)
        for each in self.recorded[known:]:
            if each.record.reason or not each.graph.program:
                each.reason = each.record.reason or "its inputs overlap, are subclasses, or are trained and updated"
                each.graph.program = None
            each.run, each.calls = each.exported, called.count(each.record)
            fate = f"runs in PyTorch, because {each.reason}" if each.reason else "compiled, and agrees with eager"
            self._progress(f"{each.graph.name}: {fate}")

    def files(self) -> dict[str, str]:
        """A pickle holds what an export does. Once loaded, it compiles nothing new."""
        halves = (half for graph in self.graphs if graph.program for half in (graph.program, graph.backward) if half)
        return files_for(self) | {
            f"{kernel.name}/kernel.py": kernel.source for half in halves for kernel in half.kernels
        }

    def drop_idle_sites(self) -> None:
        for site, (hits, _) in counts(self.model).items():
            if not hits:
                restore(self.model.get_submodule(site))
                del self.sites[site]

    def drop(self, dropped: Sequence[Recorded], reason: str = "") -> None:
        for each in dropped:
            each.graph.program, each.reason = None, each.reason or reason
            self.graphs.remove(each.graph)

    def finish(self) -> nn.Module:
        """Returns the model with its counts at zero. It goes on compiling any graph that is new to it."""
        self.is_being_made, self._progress = False, lambda _: None
        return self.apply(self.model)


def _program(executable: Executable, record: GraphRecord) -> Program:
    kept = {place: call for place, call in record.kept.calls.items() if repr(place) in executable.source}
    return Program(exportable(executable.source), load=lambda _: executable.module, is_checked=True, kept=kept)


def _unless_left_to_pytorch(record: GraphRecord, run: Callable[..., Any], *args: Any) -> Any:
    if record.reason:
        raise DeclinedError(record.reason)
    return run(*args)


def _survey(model: nn.Module, workload: Workload) -> tuple[dict[str, str], dict[str, str | None]]:
    """Returns the classes of the layers that run, and the outermost of them. `generate`, for one, calls an encoder
    itself. If each of those is called at just one set of sizes, it is listed with them."""
    layers = layers_of(model)
    ran, outermost, stack = dict[str, str](), defaultdict[str, set[str]](set), list[str]()

    def noting(name: str, forward: Forward) -> Forward:
        def call(*args: Any, **kwargs: Any) -> Any:
            ran[name] = type(layers[name]).__name__
            if not stack:
                outermost[name].add(sizes_of(args, kwargs))
            stack.append(name)
            try:
                return forward(*args, **kwargs)
            finally:
                stack.pop()

        return call

    with wrapped(layers, noting):
        workload(model)
    if not outermost:
        raise InputError("run never called the model, or any of its layers")
    is_static = all(len(sizes) == 1 for sizes in outermost.values())
    return ran, {name: sizes.pop() if is_static else None for name, sizes in outermost.items()}
