"""Assembles kernel.py: the kernels, the reference, and a `ModelNew` that chooses between them."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend, Rendered
from gpu_runner.compiler.backends.guards import guard_support, guarded_methods, print_shape, served_sizes, signature
from gpu_runner.compiler.backends.namespace import without_clashes
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ZERO, Index, print_index
from gpu_runner.compiler.ir.lazy import contiguous
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import View
from gpu_runner.compiler.passes.freezing import HELPERS, can_freeze, refresh_method
from gpu_runner.compiler.passes.fuse import ExternCall, Program
from gpu_runner.problem.source import Embedded

_REFRESH = "They were promised to be frozen; call refresh() if one is edited after all."


def render_module(program: Program, backend: Backend, schedule: Schedule, reference: Embedded | None) -> str:
    """Prints kernel.py. Without a reference, `ModelNew` is a mixin for a live module's class."""
    graph = program.graph
    rendered = backend.render([run for variant in (program, *program.variants) for run in _runs(variant)], schedule)
    launches, unfused = iter(rendered.launches), f"super().forward({signature(graph)})"
    methods = guarded_methods(program, lambda variant: _body(variant, launches, rendered, unfused), unfused)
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
    rendered = backend.render(_runs(program), schedule)
    return "\n".join(
        [rendered.kernels.strip(), "", "# forward:", *_body(program, iter(rendered.launches), rendered, "...")]
    )


def _runs(program: Program) -> list[list[Nest]]:
    runs: list[list[Nest]] = [[]]
    for k, step in enumerate(program.steps):
        if k == program.frozen:
            runs.append([])
        if isinstance(step, Nest):
            runs[-1].append(step)
        else:
            runs += [list(step.rival), []]
    return runs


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


def _body(program: Program, launches: Iterator[str], rendered: Rendered, unfused: str) -> list[str]:
    early, late = program.steps[: program.frozen], program.steps[program.frozen :]
    lines = []
    if needed := [b.name for step in early for b in step.writes if any(b in other.reads for other in late)]:
        making = [*_steps(early, program, launches, rendered, unfused), f"return {', '.join(needed)}"]
        weights = ", ".join(b.name for b in _frozen_inputs(program))
        lines = ["def _make():", *indented(making), f"{', '.join(needed)} = _freeze(self, _make, {weights})"]
    lines += _steps(late if needed else program.steps, program, launches, rendered, unfused)
    for target, value in program.updates:
        if value.buffer.name == target.name:  # A scatter has written it in place, which autograd must hear of.
            lines.append(f"torch.autograd.graph.increment_version({target.name})")
        else:
            lines.append(f"{target.name}.copy_({_view(value)})")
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
    steps: list[Nest | ExternCall], program: Program, launches: Iterator[str], rendered: Rendered, unfused: str
) -> list[str]:
    lines = []
    for step in steps:
        if isinstance(step, Nest):
            lines += [f"{b.name} = {_allocation(b, program)}" for b in step.writes if not step.scatters]
            launch = next(launches)
            if step.can_fail and rendered.reports_failure:
                lines += [f"if {launch}:", f"    return {unfused}  # To raise PyTorch's own index error."]
            elif launch:
                lines.append(launch)
        elif step.rival:
            result, sizes = step.writes[0].name, "".join(f", {s.name}" for s in step.rival[-1].symbols if not s.pinned)
            own = _steps([*step.rival], program, launches, rendered, unfused)
            for name, body in (("_own", own), ("_library", _extern_call(step))):
                lines += [f"def {name}_{result}():", *indented([*body, f"return {result}"])]
            lines.append(f"{result} = _faster(_own_{result}, _library_{result}{sizes})()")
        else:
            lines += _extern_call(step)
    return lines


def _allocation(buffer: Buffer, program: Program) -> str:
    for like in program.inputs:
        if (like.shape, like.strides, like.dtype) == (buffer.shape, buffer.strides, buffer.dtype):
            return f"torch.empty_like({like.name})"
    return f'torch.empty({print_shape(buffer.shape)}, dtype=torch.{buffer.dtype}, device="{program.graph.device}")'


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
    start = "" if view.start == ZERO else f", {buffer.name}.storage_offset() + {print_index(view.start)}"
    dense = (view.strides, buffer.strides) == (contiguous(view.shape), contiguous(buffer.shape))
    if dense and view.start == ZERO and Buffer("", "", view.shape, view.strides).span == buffer.span:
        return f"{buffer.name}.view({print_shape(view.shape)})"
    return f"{buffer.name}.as_strided({print_shape(view.shape)}, {print_shape(view.strides)}{start})"


def _literal(argument: Any) -> str:
    match argument:
        case View():
            return _view(argument)
        case Index():
            return print_index(argument)
        case list():
            return f"[{', '.join(map(_literal, argument))}]"
        case {"torch": name}:
            return f"torch.{name}"
        case {"device": name}:
            return f"torch.device({name!r})"
        case float() if not math.isfinite(argument):
            return f'float("{argument}")'
    return repr(argument)


def _extern_call(call: ExternCall) -> list[str]:
    keywords = call.node.keywords
    arguments = [f"{name}={_literal(arg)}" if name in keywords else _literal(arg) for name, arg in call.args.items()]
    text = f"torch.ops.{call.node.op}({', '.join(arguments)})"
    if call.order:
        text += f".permute{call.order}"
    if not (call.node.returns_many and call.results):
        return [f"{call.writes[0].name} = {text}.contiguous()" if call.writes else text]
    names = [b.name if b else "_" for b in call.results]
    return [
        f"{', '.join(names)}{',' if len(names) == 1 else ''} = {text}",
        *(f"{b.name} = {b.name}.contiguous()" for b in call.writes),
    ]
