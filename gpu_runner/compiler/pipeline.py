"""Runs the passes over a graph, and has a backend print the result as kernel.py."""

import linecache
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.schedule import Partition, Schedule
from agent_runtime.errors import InputError
from gpu_runner.compiler.backends.base import Backend
from gpu_runner.compiler.backends.cpp import CPP
from gpu_runner.compiler.backends.draft import render_draft
from gpu_runner.compiler.backends.function import render_function
from gpu_runner.compiler.backends.module import render_excerpt, render_module, whole_partition
from gpu_runner.compiler.backends.triton import TRITON
from gpu_runner.compiler.ir.convolution import ChannelsLastConvolution, Convolution, FilterGradient
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.passes.algebra import simplified
from gpu_runner.compiler.passes.attention import with_attention_nodes
from gpu_runner.compiler.passes.cleaning import cleaned
from gpu_runner.compiler.passes.convolution_gradients import with_convolution_gradients_split
from gpu_runner.compiler.passes.folding import folded
from gpu_runner.compiler.passes.freezing import can_freeze, with_frozen_weights
from gpu_runner.compiler.passes.fuse import Program, fuse
from gpu_runner.compiler.passes.layouts import Choices, with_channels_last
from gpu_runner.compiler.passes.templates import with_templates
from gpu_runner.compiler.passes.templates.attention import with_flash_attention, with_grouped_heads
from gpu_runner.compiler.passes.templates.heads import with_heads
from gpu_runner.compiler.tuning.kernels import likeliest_schedule
from gpu_runner.problem.source import Embedded

BACKENDS = {"cpp": CPP, "triton": TRITON}


@dataclass(frozen=True)
class CompiledGraph:
    program: Program
    backend: Backend
    schedule: Schedule
    reference: Embedded | None
    tuned: Mapping[str, Schedule] = field(default_factory=dict)
    """The schedules that `function` gives to kernels, by what `identify` calls them. Rules choose for the others."""
    backwards: tuple[Program, ...] = ()
    """If the graph trains, the backward pass of the program and of each of its variants."""

    @cached_property
    def source(self) -> str:
        """The text of kernel.py, which needs nothing from Fusewright."""
        return render_module(*self._passes, self.backend, self.schedule, self.reference)

    @property
    def _passes(self) -> tuple[Program, list[Program]]:
        """Each kernel of a training step has a schedule of its own, since they are too unlike to share one."""
        program = self._each_scheduled(self.program) if self.backwards else self.program
        return program, [self._each_scheduled(backward) for backward in self.backwards]

    def _each_scheduled(self, program: Program) -> Program:
        steps = [self.scheduled(step) if isinstance(step, Nest) else step for step in program.steps]
        return replace(program, steps=steps, variants=tuple(map(self._each_scheduled, program.variants)))

    @property
    def partition(self) -> Partition:
        return whole_partition(self.program, self.backwards)

    def function(self, stepwise: bool = False) -> str:
        """Prints the module for a graph of torch.compile, whose `call(args)` runs the kernels."""
        return render_function(self._each_scheduled(self.program), self.backend, self.schedule, stepwise)

    def identify(self, nest: Nest) -> str:
        """Returns a name that equal kernels share. It is in the name of their function, unless they are `tuned`."""
        return self.backend.identify(self._by_rule(nest), self.schedule)

    def _by_rule(self, nest: Nest) -> Nest:
        return replace(nest, schedule=likeliest_schedule(nest, self.schedule)) if self.backend is CPP else nest

    def scheduled(self, nest: Nest) -> Nest:
        own = self.tuned.get(self.identify(nest)) if self.tuned else None
        return replace(nest, schedule=own) if own else self._by_rule(nest)

    @property
    def excerpt(self) -> str:
        """The kernels and their launches alone, for an LLM to read."""
        return render_excerpt(*self._passes, self.backend, self.schedule)

    @property
    def draft(self) -> str:
        """The kernels and `forward` as an LLM would write them, for one to edit."""
        dsl = next(name for name, backend in BACKENDS.items() if backend is self.backend)
        return render_draft(*self._passes, self.backend, self.schedule, dsl)

    def load(self) -> ModuleType:
        """Imports kernel.py into this process, with no sandbox. That builds its C++, or finds it in the cache."""
        return load_source(self.source)


def compile_graph(
    graph: Graph, backend: str, schedule: Schedule | None = None, reference: Embedded | None = None
) -> CompiledGraph:
    """Compiles a graph with one of `BACKENDS`. Nothing is built, run or timed.

    Given a problem's text as `reference`, kernel.py holds that too, and its `ModelNew` derives from the problem's
    `Model`. Otherwise its `wrap` puts `ModelNew` in front of the class of the module that was captured.
    """
    if backend not in BACKENDS:
        raise InputError(f"the generator writes {' and '.join(BACKENDS)}, not {backend}")
    schedule, printer = schedule or Schedule(), BACKENDS[backend]
    halves = (variant.backward for variant in (graph, *graph.variants))
    backwards = tuple(_run_passes(half, printer, schedule) for half in halves if half)
    return CompiledGraph(_run_passes(graph, printer, schedule), printer, schedule, reference, backwards=backwards)


def partition_of(graph: Graph) -> Partition:
    """Returns the partition that the planner starts from, before any schedule is chosen."""
    return compile_graph(graph, "cpp" if graph.device == "cpu" else "triton").partition


def _run_passes(graph: Graph, backend: Backend, schedule: Schedule) -> Program:
    graph = cleaned(graph)
    graph, rewrites = simplified(graph) if schedule.algebra else (graph, ())
    freezes = schedule.holds and can_freeze(graph)
    if freezes and schedule.algebra:
        graph, folds = folded(graph)
        rewrites += folds
    convolves = schedule.products and ChannelsLastConvolution in backend.templates
    graph = with_convolution_gradients_split(graph, convolves, schedule.native_bfloat16)
    threads = max(schedule.splitting.min_rows // 2, 1)
    graph = with_channels_last(graph, Choices(convolves, schedule.winograd, freezes, threads))
    for_gpu = backend is not CPP
    # A CPU's written-out attention counts among its matmuls, which the tuner times against the library's.
    prepared = with_attention_nodes(graph, for_gpu) if schedule.flash and (for_gpu or schedule.products) else graph
    sdpa = schedule.sdpa if for_gpu else "own" if schedule.flash else "library"
    if not for_gpu and sdpa == "own":
        prepared = with_grouped_heads(prepared)
    program = fuse(prepared, schedule.splitting, epilogues=schedule.products and backend.rivals_the_library)
    program = with_flash_attention(_as_written(program, graph), sdpa, for_gpu, schedule.native_bfloat16)
    program = with_heads(program, for_gpu)
    if schedule.products:
        program = with_templates(program, backend.templates, backend.rivals_the_library, schedule.native_bfloat16)
    if freezes:
        program = with_frozen_weights(program)
    templates = [nest.template for nest in program.nests]
    if schedule.winograd and any(isinstance(t, Convolution) and t.may_transform for t in templates):
        rewrites += ("Winograd's transform is used along one axis of a convolution",)
    if any(isinstance(t, ChannelsLastConvolution | FilterGradient) and t.filter.transforms for t in templates):
        rewrites += ("Winograd's transform is used on tiles of a channels-last convolution",)
    return replace(program, rewrites=rewrites)


def _as_written(program: Program, graph: Graph) -> Program:
    """Gives the program back the graph that it came from, which is plain data."""
    return replace(program, graph=graph, variants=tuple(map(_as_written, program.variants, graph.variants)))


def load_source(source: str) -> ModuleType:
    """Runs the text of a kernel.py as a new module."""
    module = ModuleType("fusewright_kernel")
    name = f"fusewright-kernel-{sha256(source)[:12]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads its source.
    exec(compile(source, name, "exec", dont_inherit=True), vars(module))
    return module
