"""Assembles kernel.py: the kernels, the reference, and a `ModelNew` that chooses between them."""

import math
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.guards import guard_support, guarded_methods, served_sizes, signature, spell_shape
from gpu_runner.compiler.backends.namespace import kept_apart
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ZERO, Index, spell
from gpu_runner.compiler.ir.lazy import contiguous
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Convolution, View
from gpu_runner.compiler.passes.algebra import simplified
from gpu_runner.compiler.passes.folding import folded
from gpu_runner.compiler.passes.freezing import HELPERS, can_hold, refresher, with_holding
from gpu_runner.compiler.passes.fuse import Program, TorchCall, fuse
from gpu_runner.compiler.passes.templates import with_products
from gpu_runner.problem.source import Embedded
from gpu_runner.toolchains.base import Generated, Rendered

_REFRESH = "They were promised to be frozen; call refresh() if one is edited after all."


def program_for(graph: Graph, dsl: Generated, schedule: Schedule) -> Program:
    graph, rewrites = simplified(graph) if schedule.algebra else (graph, ())
    holds = schedule.holds and can_hold(graph)
    if holds and schedule.algebra:
        graph, folds = folded(graph)
        rewrites += folds
    program = fuse(graph, schedule.splitting)
    if schedule.products:
        program = with_products(program, dsl.contractions, dsl.rivals_the_library)
    program = with_holding(program) if holds else program
    if schedule.winograd and any(_may_transform(nest) for nest in program.nests):
        rewrites += ("Winograd's transform is used along one axis of a convolution",)
    return replace(program, rewrites=rewrites)


def _may_transform(nest: Nest) -> bool:
    return isinstance(nest.contraction, Convolution) and nest.contraction.may_transform


def render_module(program: Program, dsl: Generated, schedule: Schedule, reference: Embedded | None) -> str:
    """Without a reference, `ModelNew` is a mixin for a live module's class."""
    graph = program.graph
    rendered = dsl.render([nest for variant in (program, *program.variants) for nest in variant.nests], schedule)
    launches, unfused = iter(rendered.launches), f"super().forward({signature(graph)})"
    methods = guarded_methods(program, lambda variant: _body(variant, launches, rendered, unfused), unfused)
    holds = any(variant.held for variant in (program, *program.variants))
    if holds:  # The reference may be about to train.
        methods = re.sub(r"( +)_fall_back\(", r"\1_held.pop(self, None)\n\g<0>", methods)
    if can_hold(graph):
        methods += refresher(holds, may_inherit=not reference or "refresh" in reference.body)
    guards = guard_support(graph, methods)
    standard = sorted(line for line in {*guards.imports, *rendered.imports} if "triton" not in line)
    third_party = ["import torch", *(line for line in rendered.imports if "triton" in line)]
    model = f"class ModelNew({'Model' if reference else 'torch.nn.Module'}):\n{methods}"
    imports, kernels, guarded = kept_apart(
        [
            "\n".join([*standard, "", *third_party]),
            rendered.definitions,
            "\n\n\n".join([guards.definitions, *([HELPERS] if holds else []), model]),
        ],
        graph.namespace,
    )
    head = "\n\n".join([_header(program, schedule), *(reference.futures if reference else ()), imports, kernels])
    if not reference:
        return f"{head}\n\n\n{guarded}\n"
    comment = "# The reference, which also serves every call that the kernel does not."
    return f"{head}\n\n\n{comment}\n{reference.body}\n\n\n{guarded}\n"


def render_excerpt(program: Program, dsl: Generated, schedule: Schedule) -> str:
    rendered = dsl.render(program.nests, schedule)
    return "\n".join(
        [rendered.kernels.strip(), "", "# forward:", *_body(program, iter(rendered.launches), rendered, "...")]
    )


def render_unchanged(reference: Embedded | None) -> str:
    body = refresher(False, False).strip() if reference and "refresh" not in reference.body else "pass"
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
        return f"{dtype}[{', '.join(map(spell, view.shape))}]"

    graph, partition = program.graph, program.partition()
    moved = sum(r.bytes_read + r.bytes_written for r in partition.regions)
    given = [f"{b.name}: {tensor(b)}" for b, i in zip(program.inputs, graph.inputs, strict=True) if i.is_argument]
    held = ", ".join(b.name for b in _held_from(program))
    facts = {
        "Takes": f"{', '.join(given)} on {graph.device}",
        "Returns": ", ".join(map(tensor, program.outputs)),
        "Sizes": served_sizes(graph),
        "Schedule": f"{len(partition.regions)} loop nest(s) moving {moved / 1e6:.3g} MB; {schedule}",
        "In PyTorch": ", ".join(dict.fromkeys(d.op for d in partition.delegated)) or "nothing",
        **({"Holds": f"what it derives from {held}. {_REFRESH}"} if held else {}),
        **({"Algebra": "; ".join(program.rewrites)} if program.rewrites else {}),
    }
    table = "\n".join(textwrap.fill(f"{k:<12}{v}", 118, subsequent_indent=" " * 12) for k, v in facts.items())
    return (
        '"""A fused forward pass, generated by Fusewright. receipt.json records how it was checked and timed.\n\n'
        f"{table}\n\n"
        'Any other call, or one that needs gradients, runs the PyTorch reference and warns once.\n"""'
    )


def _held_from(program: Program) -> list[Buffer]:
    return [b for b in program.inputs if any(b in step.reads for step in program.steps[: program.held])]


def _body(program: Program, launches: Iterator[str], rendered: Rendered, unfused: str) -> list[str]:
    early, late = program.steps[: program.held], program.steps[program.held :]
    lines = []
    if needed := [b.name for step in early for b in step.writes if any(b in other.reads for other in late)]:
        making = [*_steps(early, program, launches, rendered, unfused), f"return {', '.join(needed)}"]
        weights = ", ".join(b.name for b in _held_from(program))
        lines = [
            "def _make():",
            *("    " + line for line in making),
            f"{', '.join(needed)} = _hold(self, _make, {weights})",
        ]
    lines += _steps(late if needed else program.steps, program, launches, rendered, unfused)
    lines += [f"{target.name}.copy_({_view(value)})" for target, value in program.updates]
    return [*lines, "return " + program.graph.returns.format(*_returned(program))]


def _returned(program: Program) -> Iterator[str]:
    for position, output in enumerate(program.outputs):
        alias, buffer = program.graph.aliases.get(position), output.buffer
        if alias and alias.dtype != buffer.dtype:
            yield f"{_view(output)}.view(torch.{alias.dtype})"
        elif alias and not alias.is_base and output == View.of(buffer):
            yield f"{buffer.name}.view_as({buffer.name})"
        elif (order := program.graph.orders.get(position)) and output.strides == contiguous(output.shape):
            # No nest can write this dtype, so PyTorch copies it into eager's order.
            yield f"{_view(output)}.permute{order}.contiguous().permute{tuple(map(order.index, range(len(order))))}"
        else:
            yield _view(output)


def _steps(
    steps: list[Nest | TorchCall], program: Program, launches: Iterator[str], rendered: Rendered, unfused: str
) -> list[str]:
    lines = []
    for step in steps:
        if isinstance(step, Nest):
            lines += [f"{b.name} = {_allocation(b, program)}" for b in step.writes]
            launch = next(launches)
            if step.can_fail and rendered.reports_failure:
                lines += [
                    f"if {launch}:",
                    f"    return {unfused}  # To raise PyTorch's own index error.",
                ]
            else:
                lines.append(launch)
        else:
            lines += _torch_call(step)
    return lines


def _allocation(buffer: Buffer, program: Program) -> str:
    for like in program.inputs:
        if (like.shape, like.strides, like.dtype) == (buffer.shape, buffer.strides, buffer.dtype):
            return f"torch.empty_like({like.name})"
    return f'torch.empty({spell_shape(buffer.shape)}, dtype=torch.{buffer.dtype}, device="{program.graph.device}")'


def _view(view: View) -> str:
    buffer = view.buffer
    if view == View.of(buffer):
        return buffer.name
    if (
        view.start == ZERO
        and (view.shape, view.strides) == (buffer.shape[::-1], buffer.strides[::-1])
        and len(view.shape) == 2
    ):
        return f"{buffer.name}.t()"
    start = "" if view.start == ZERO else f", {buffer.name}.storage_offset() + {spell(view.start)}"
    dense = (view.strides, buffer.strides) == (contiguous(view.shape), contiguous(buffer.shape))
    if dense and view.start == ZERO and Buffer("", "", view.shape, view.strides).span == buffer.span:
        return f"{buffer.name}.view({spell_shape(view.shape)})"
    return f"{buffer.name}.as_strided({spell_shape(view.shape)}, {spell_shape(view.strides)}{start})"


def _literal(argument: Any) -> str:
    match argument:
        case View():
            return _view(argument)
        case Index():
            return spell(argument)
        case list():
            return f"[{', '.join(map(_literal, argument))}]"
        case {"torch": name}:
            return f"torch.{name}"
        case {"device": name}:
            return f"torch.device({name!r})"
        case float() if not math.isfinite(argument):
            return f'float("{argument}")'
    return repr(argument)


def _torch_call(call: TorchCall) -> list[str]:
    keywords = call.node.keywords
    arguments = [f"{name}={_literal(arg)}" if name in keywords else _literal(arg) for name, arg in call.args.items()]
    text = f"torch.ops.{call.node.op}({', '.join(arguments)})"
    if not (call.node.returns_many and call.results):
        return [f"{call.writes[0].name} = {text}.contiguous()" if call.writes else text]
    names = [b.name if b else "_" for b in call.results]
    return [
        f"{', '.join(names)}{',' if len(names) == 1 else ''} = {text}",
        *(f"{b.name} = {b.name}.contiguous()" for b in call.writes),
    ]
