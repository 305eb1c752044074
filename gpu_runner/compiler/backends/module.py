"""Assembles kernel.py: the kernels, the reference, and a `ModelNew` that chooses between them."""

import re
import textwrap

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend
from gpu_runner.compiler.backends.guards import guard_support, guarded_methods, served_sizes, signature
from gpu_runner.compiler.backends.namespace import without_clashes
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.backends.steps import Block, Launches, finishing, needed_after
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import print_index
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.passes.freezing import HELPERS, can_freeze, refresh_method
from gpu_runner.compiler.passes.fuse import Program
from gpu_runner.problem.source import Embedded

_REFRESH = "They were promised to be frozen; call refresh() if one is edited after all."


def render_module(program: Program, backend: Backend, schedule: Schedule, reference: Embedded | None) -> str:
    """Prints kernel.py. Without a reference, `ModelNew` is a mixin for a live module's class."""
    graph = program.graph
    bodies = {id(variant): _Forward(variant) for variant in (program, *program.variants)}
    rendered = backend.render([run for body in bodies.values() for run in body.runs], schedule, False)
    launches, unfused = iter(rendered.launches), f"super().forward({signature(graph)})"
    methods = guarded_methods(program, lambda variant: bodies[id(variant)].lines(launches, unfused), unfused)
    freezes = any(variant.frozen for variant in (program, *program.variants))
    if freezes:  # The reference may be about to train.
        methods = re.sub(r"( +)_fall_back\(", r"\1_frozen.pop(self, None)\n\g<0>", methods)
    if can_freeze(graph):
        methods += refresh_method(freezes, may_inherit=not reference or "refresh" in reference.body)
    guards = guard_support(graph, methods)
    standard = sorted(line for line in {*guards.imports, *rendered.imports} if "triton" not in line)
    third_party = ["import torch", *(line for line in rendered.imports if "triton" in line)]
    model = f"class ModelNew({'Model' if reference else 'torch.nn.Module'}):\n{methods}"
    imports, kernels, guarded = without_clashes(
        [
            "\n".join([*standard, "", *third_party]),
            rendered.definitions,
            "\n\n\n".join([guards.definitions, *([HELPERS] if freezes else []), model]),
        ],
        graph.namespace,
    )
    head = "\n\n".join([_header(program, schedule), *(reference.futures if reference else ()), imports, kernels])
    if not reference:
        return f"{head}\n\n\n{guarded}\n"
    comment = "# The reference, which also serves every call that the kernel does not."
    return f"{head}\n\n\n{comment}\n{reference.body}\n\n\n{guarded}\n"


def render_excerpt(program: Program, backend: Backend, schedule: Schedule) -> str:
    body = _Forward(program)
    rendered = backend.render(body.runs, schedule, False)
    return "\n".join([rendered.kernels.strip(), "", "# forward:", *body.lines(iter(rendered.launches), "...")])


def render_unchanged(reference: Embedded | None) -> str:
    body = refresh_method(False, False).strip() if reference and "refresh" not in reference.body else "pass"
    parts = [
        '"""The PyTorch reference, unchanged. receipt.json says why Fusewright wrote no kernel."""',
        "\n".join(reference.futures) if reference else "",
        reference.body if reference else "import torch",
        f"\nclass ModelNew({'Model' if reference else 'torch.nn.Module'}):\n    {body}",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _header(program: Program, schedule: Schedule) -> str:
    def tensor(view: Buffer | View) -> str:
        dtype = view.dtype if isinstance(view, Buffer) else view.buffer.dtype
        return f"{dtype}[{', '.join(map(print_index, view.shape))}]"

    graph, partition = program.graph, program.partition(schedule.resident)
    moved = sum(r.bytes_read + r.bytes_written for r in partition.regions)
    given = [f"{b.name}: {tensor(b)}" for b, i in zip(program.inputs, graph.inputs, strict=True) if i.is_argument]
    frozen = ", ".join(b.name for b in _frozen_inputs(program))
    facts = {
        "Takes": f"{', '.join(given)} on {graph.device}",
        "Returns": ", ".join(map(tensor, program.outputs)),
        "Sizes": served_sizes(graph),
        "Schedule": f"{len(partition.regions)} loop nest(s) moving {moved / 1e6:.3g} MB; {schedule}",
        "In PyTorch": ", ".join(dict.fromkeys(d.op for d in partition.delegated)) or "nothing",
        **({"Holds": f"what it derives from {frozen}. {_REFRESH}"} if frozen else {}),
        **({"Algebra": "; ".join(program.rewrites)} if program.rewrites else {}),
    }
    table = "\n".join(textwrap.fill(f"{k:<12}{v}", 118, subsequent_indent=" " * 12) for k, v in facts.items())
    return (
        '"""A fused forward pass, generated by Fusewright. receipt.json records how it was checked and timed.\n\n'
        f"{table}\n\n"
        'Any other call, or one that needs gradients, runs the PyTorch reference and warns once.\n"""'
    )


def _frozen_inputs(program: Program) -> list[Buffer]:
    return [b for b in program.inputs if any(b in step.reads for step in program.steps[: program.frozen])]


class _Forward:
    """The body of `forward` for one variant of a program, after its guards."""

    def __init__(self, program: Program) -> None:
        early, late = program.steps[: program.frozen], program.steps[program.frozen :]
        self.program, wanted = program, {buffer.name for step in late for buffer in step.reads}
        self.held = [buffer.name for step in early for buffer in step.writes if buffer.name in wanted]
        self.making = Block(early if self.held else [], self.held)
        self.rest = Block(late if self.held else program.steps, needed_after(program))
        self.runs = [*self.making.runs, *self.rest.runs]

    def lines(self, launches: Launches, unfused: str) -> list[str]:
        program, lines, on_failure = self.program, [], f"return {unfused}  # To raise PyTorch's own index error."
        if held := ", ".join(self.held):
            making = [*self.making.lines(program, launches, on_failure), f"return {held}"]
            weights = ", ".join(buffer.name for buffer in _frozen_inputs(program))
            lines = ["def _make():", *indented(making), f"{held} = _freeze(self, _make, {weights})"]
        return [*lines, *self.rest.lines(program, launches, on_failure), *finishing(program)]
