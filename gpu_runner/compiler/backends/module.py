"""Assembles kernel.py: the kernels, the reference, and a `ModelNew` that chooses between them."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace

from agent_runtime.contracts.graph import DRAWS_KEYS
from agent_runtime.contracts.schedule import Partition, Schedule
from gpu_runner.compiler.backends import autograd
from gpu_runner.compiler.backends.autograd import AutogradFunction
from gpu_runner.compiler.backends.base import Backend
from gpu_runner.compiler.backends.building import WITH_A_COMPILER, WITH_TRITON, needs, tolerant
from gpu_runner.compiler.backends.guards import guard_support, guarded_methods, served_sizes, signature
from gpu_runner.compiler.backends.namespace import without_clashes
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.backends.steps import Block, Launches, finishing, needed_after
from gpu_runner.compiler.backends.surroundings import completed, copied, use_of, with_guard_lines
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import print_index
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.passes.freezing import HELPERS, can_freeze, refresh_method, thawing
from gpu_runner.compiler.passes.fuse import Program
from gpu_runner.problem.source import Embedded

_REFRESH = "They were promised to be frozen; call refresh() if one is edited after all."


def render_module(
    program: Program, backwards: Sequence[Program], backend: Backend, schedule: Schedule, reference: Embedded | None
) -> str:
    """Prints kernel.py. If it trains, `backwards` has a program for this one and for each of its variants. Without a
    reference, `wrap` puts `ModelNew` in front of a live module's class."""
    graph = program.graph
    bodies = dict(zip(map(id, (program, *program.variants)), bodies_of(program, backwards), strict=True))
    rendered = backend.render([run for body in bodies.values() for run in body.runs], schedule, False)
    launches, unfused = iter(rendered.launches), f"super().forward({signature(graph)})"
    functions = [body.definition(launches) for body in bodies.values() if isinstance(body, AutogradFunction)]
    tritons = [line for line in rendered.imports if "triton" in line]
    methods = guarded_methods(program, lambda each: bodies[id(each)].lines(launches, unfused), unfused, bool(tritons))
    freezes = any(variant.frozen for variant in (program, *program.variants))
    if freezes:
        methods = thawing(methods)
    if can_freeze(graph) and not backwards:
        methods += refresh_method(freezes, may_inherit=not reference or "refresh" in reference.body)
    guards = guard_support(program, methods)
    unbuilt = copied("unbuilt")
    model = completed(
        f"class ModelNew({'Model' if reference else 'torch.nn.Module'}):\n{methods}", graph, not reference
    )
    standard = sorted({*guards.imports, *rendered.imports, *unbuilt.imports, *model.imports} - {*tritons})
    helpers = [autograd.HELPERS] if backwards else [HELPERS] if freezes else []
    imports, kernels, guarded = without_clashes(
        [
            "\n".join([*standard, "", "import torch"]),
            f"{unbuilt.definitions}\n\n\n" + tolerant("\n".join([*tritons, rendered.definitions])),
            "\n\n\n".join([guards.definitions, *helpers, *functions, model.definitions]),
        ],
        graph.namespace,
    )
    guarded = with_guard_lines(guarded)
    needed = needs("torch", WITH_TRITON if tritons else WITH_A_COMPILER, reference.body if reference else "")
    header = _header(program, backwards, schedule, needed, "" if reference else f"{use_of(graph)}\n")
    head = "\n\n".join([header, *(reference.futures if reference else ()), imports, kernels])
    if not reference:
        return f"{head}\n\n\n{guarded}\n"
    comment = "# The reference, which also serves every call that the kernel does not."
    return f"{head}\n\n\n{comment}\n{reference.body}\n\n\n{guarded}\n"


def bodies_of(program: Program, backwards: Sequence[Program]) -> list["_Forward | AutogradFunction"]:
    variants = (program, *program.variants)
    if not backwards:
        return [_Forward(variant) for variant in variants]
    pairs = enumerate(zip(variants, backwards, strict=True))
    return [AutogradFunction(forward, backward, f"_Fused{k or ''}") for k, (forward, backward) in pairs]


def render_excerpt(program: Program, backwards: Sequence[Program], backend: Backend, schedule: Schedule) -> str:
    body = bodies_of(program, backwards)[0]
    rendered = backend.render(body.runs, schedule, False)
    launches = iter(rendered.launches)
    function = [body.definition(launches), ""] if isinstance(body, AutogradFunction) else []
    return "\n".join([rendered.kernels.strip(), "", *function, "# forward:", *body.lines(launches, "...")])


def whole_partition(program: Program, backwards: Sequence[Program], resident: int = Schedule().resident) -> Partition:
    """Counts both passes. Drawing dropout's keys from PyTorch's generator leaves no work to PyTorch."""
    if not backwards:
        return program.partition(resident)
    first = program.partition(resident)
    second = replace(backwards[0], variants=tuple(backwards[1:])).partition(resident)
    return Partition(
        regions=first.regions + second.regions,
        delegated=tuple(left for left in first.delegated + second.delegated if left.op != DRAWS_KEYS),
        rewrites=tuple(dict.fromkeys(first.rewrites + second.rewrites)),
        trains=True,
    )


def render_unchanged(reference: Embedded | None) -> str:
    body = refresh_method(False, False).strip() if reference and "refresh" not in reference.body else "pass"
    facts = needs("", "", reference.body) if reference else f"{use_of(None)}\n{needs('torch', '', '')}"
    parts = [
        f'"""The PyTorch reference, unchanged. receipt.json says why Fusewright wrote no kernel.\n\n{facts}\n"""',
        "\n".join(reference.futures) if reference else "",
        reference.body if reference else "import torch",
        f"\nclass ModelNew({'Model' if reference else 'torch.nn.Module'}):\n    {body}",
        "" if reference else '\ndef wrap(original):\n    """Return it as it is."""\n    return original',
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _header(program: Program, backwards: Sequence[Program], schedule: Schedule, needed: str, use: str) -> str:
    def tensor(view: Buffer | View) -> str:
        dtype = view.dtype if isinstance(view, Buffer) else view.buffer.dtype
        return f"{dtype}[{', '.join(map(print_index, view.shape))}]"

    graph, partition = program.graph, whole_partition(program, backwards, schedule.resident)
    moved = sum(r.bytes_read + r.bytes_written for r in partition.regions)
    given = [f"{b.name}: {tensor(b)}" for b, i in zip(program.inputs, graph.inputs, strict=True) if i.is_argument]
    frozen = ", ".join(b.name for b in _frozen_inputs(program))
    facts = {
        "Takes": f"{', '.join(given)} on {graph.device}",
        "Returns": ", ".join(map(tensor, program.outputs)),
        **(_training_facts(program, tensor) if backwards else {}),
        "Sizes": served_sizes(graph),
        "Schedule": f"{len(partition.regions)} loop nest(s) moving {moved / 1e6:.3g} MB; {schedule}",
        "In PyTorch": ", ".join(dict.fromkeys(d.op for d in partition.delegated)) or "nothing",
        **({"Holds": f"what it derives from {frozen}. {_REFRESH}"} if frozen else {}),
        **({"Algebra": "; ".join(partition.rewrites)} if partition.rewrites else {}),
    }
    table = "\n".join(textwrap.fill(f"{k:<12}{v}", 118, subsequent_indent=" " * 12) for k, v in facts.items())
    table = f"{use}{table}\n{needed}"
    if backwards:
        return (
            '"""Fused forward and backward passes, generated by Fusewright. receipt.json records how they were checked.'
            f"\n\n{table}\n\n"
            'Any other call runs the PyTorch reference and warns once. A second derivative is refused.\n"""'
        )
    return (
        '"""A fused forward pass, generated by Fusewright. receipt.json records how it was checked and timed.\n\n'
        f"{table}\n\n"
        'Any other call, or one that needs gradients, runs the PyTorch reference and warns once.\n"""'
    )


def _training_facts(program: Program, tensor: Callable[[Buffer | View], str]) -> dict[str, str]:
    training = program.graph.training
    assert training
    names = {given.value.name: b.name for given, b in zip(program.graph.inputs, program.inputs, strict=True)}
    saved = [names[at] if isinstance(at, str) else tensor(program.outputs[at]) for at in training.saved.values()]
    return {
        "Returns": ", ".join(tensor(program.outputs[k]) for k in training.results),
        "Gradients": ", ".join(names[name] for name in training.gradients),
        "Saves": ", ".join(saved) or "nothing",
    }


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
