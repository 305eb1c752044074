"""Assembles kernel.py: the kernels, the reference, and a `ModelNew` that chooses between them."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.codegen.expr import Buffer
from gpu_runner.codegen.fuse import Program, TorchCall, View
from gpu_runner.codegen.index import ZERO, Index, Sym, spell
from gpu_runner.codegen.lazy import Shape, contiguous
from gpu_runner.codegen.nest import Nest
from gpu_runner.dsls.base import Dsl, Rendered
from gpu_runner.source import Embedded

_GUARDS = """def _fits(tensor, dtype, shape, strides=None):
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.shape == shape
        and {on_device}
        and tensor.layout is torch.strided
        and (tensor.is_contiguous() if strides is None else tensor.stride() == strides)
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not tensor.is_neg()
    )


def _is_plain_call():
    \"\"\"No autocast, tracing, vmap or forward-mode gradients, none of which can see into a kernel.\"\"\"
    return not (
        torch.is_autocast_enabled("{device}")
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    )


_warned = weakref.WeakSet()


def _fall_back(model, seen):
    tensors = {{name: t for name, t in seen.items() if isinstance(t, torch.Tensor)}}
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values()):
        cause = "this call needs gradients, and the kernel is forward only (try torch.no_grad())"
    else:
        given = ", ".join(f"{{name}} {{t.dtype}}{{list(t.shape)}}" for name, t in list(tensors.items())[:3])
        cause = f"the tensors ({{given}}) or settings of this call are not those that the kernel was made for"
    if os.environ.get("FUSEWRIGHT_STRICT") == "1":
        raise RuntimeError(f"{{cause}}, and falling back is off (FUSEWRIGHT_STRICT, which the gates set)")
    if model not in _warned:
        _warned.add(model)
        warnings.warn(f"{{cause}}, so the PyTorch reference is running instead", RuntimeWarning, stacklevel=5)"""

_OPTIONAL_GUARDS = {
    "_is_layer(": """def _is_layer(layer, kind, hooks=0):
    hooked = len(layer._forward_pre_hooks) + len(layer._forward_hooks)
    everywhere = torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks
    return type(layer).__name__ == kind and hooked == hooks and not everywhere and "forward" not in vars(layer)""",
    "_lacks(": """def _lacks(read):
    try:
        read()
    except AttributeError:
        return True
    return False""",
    "_is_apart(": """def _is_apart(updated, *others):
    return all(updated.untyped_storage().data_ptr() != other.untyped_storage().data_ptr() for other in others)""",
}

_CONSTRUCTOR = """    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        given = inspect.signature(super().__init__).bind(*args, **kwargs)
        given.apply_defaults()
        made_for = {init_args}
        self._built_alike = all(repr(given.arguments[name]) == repr(value) for name, value in made_for.items())

"""
_ON_DEVICE = {"cpu": "tensor.is_cpu", "cuda": "tensor.get_device() == torch.cuda.current_device()"}


def render_module(program: Program, dsl: Dsl, schedule: Schedule, reference: Embedded | None) -> str:
    """Without a reference, `ModelNew` is a mixin for a live module's class."""
    graph = program.graph
    rendered = dsl.render(program.nests, schedule)
    imports = {
        "import os",
        "import warnings",
        "import weakref",
        *rendered.imports,
        *(["import inspect"] if graph.init_args else []),
    }
    standard = sorted(line for line in imports if "triton" not in line)
    third_party = ["import torch", *(line for line in rendered.imports if "triton" in line)]
    constructor = _CONSTRUCTOR.format(init_args=graph.init_args) if graph.init_args else ""
    body = textwrap.indent("\n".join(_forward(program, rendered)), "    ")
    head = [
        _header(program, schedule),
        *(reference.futures if reference else ()),
        "\n".join(standard),
        "\n".join(third_party),
    ]
    parts = [
        "\n\n".join([*head, rendered.definitions]),
        *(
            [f"# The reference, which also serves every call that the kernel does not.\n{reference.body}"]
            if reference
            else []
        ),
        _GUARDS.format(on_device=_ON_DEVICE[graph.device], device=graph.device),
        *(helper for use, helper in _OPTIONAL_GUARDS.items() if use in body),
        f"class ModelNew({'Model' if reference else 'torch.nn.Module'}):\n{constructor}{body}",
    ]
    return "\n\n\n".join(parts) + "\n"


def render_unchanged(reference: Embedded | None) -> str:
    parts = [
        '"""The PyTorch reference, unchanged. receipt.json says why Fusewright wrote no kernel."""',
        "\n".join(reference.futures) if reference else "",
        reference.body if reference else "import torch",
        f"\nclass ModelNew({'Model' if reference else 'torch.nn.Module'}):\n    pass",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _header(program: Program, schedule: Schedule) -> str:
    def tensor(view: Buffer | View) -> str:
        dtype = view.dtype if isinstance(view, Buffer) else view.buffer.dtype
        return f"{dtype}[{', '.join(map(spell, view.shape))}]"

    graph, partition = program.graph, program.partition()
    moved = sum(r.bytes_read + r.bytes_written for r in partition.regions)
    given = [f"{b.name}: {tensor(b)}" for b, i in zip(program.inputs, graph.inputs, strict=True) if i.is_argument]
    sizes = [
        f"{s.name} from {s.least}{f' to {s.most}' if s.most else ' up'}, tuned at {s.example}" for s in graph.symbols
    ]
    facts = {
        "Takes": f"{', '.join(given)} on {graph.device}",
        "Returns": ", ".join(map(tensor, program.outputs)),
        "Sizes": "; ".join(sizes) or "fixed",
        "Schedule": f"{len(partition.regions)} loop nest(s) moving {moved / 1e6:.3g} MB; {schedule}",
        "In PyTorch": ", ".join(dict.fromkeys(d.op for d in partition.delegated)) or "nothing",
    }
    table = "\n".join(textwrap.fill(f"{k:<12}{v}", 118, subsequent_indent=" " * 12) for k, v in facts.items())
    return (
        '"""A fused forward pass, generated by Fusewright. receipt.json records how it was checked and timed.\n\n'
        f"{table}\n\n"
        'Any other call, or one that needs gradients, runs the PyTorch reference and warns once.\n"""'
    )


def _forward(program: Program, rendered: Rendered) -> Iterator[str]:
    graph = program.graph
    signature = ", ".join(graph.parameters) if graph.parameters is not None else "*args, **kwargs"
    fall_back = ["    _fall_back(self, locals())", f"    return super().forward({signature})"]
    yield f"def forward({', '.join(filter(None, ['self', signature]))}):"
    lines = [*_checks(program), "if not covered:", *fall_back]
    launches = iter(rendered.launches)
    for step in program.steps:
        if isinstance(step, Nest):
            lines += [f"{b.name} = {_allocation(b, program)}" for b in step.writes]
            launch = next(launches)
            if step.can_fail and rendered.reports_failure:
                lines += [
                    f"if {launch}:",
                    f"    return super().forward({signature})  # To raise PyTorch's own index error.",
                ]
            else:
                lines.append(launch)
        else:
            lines += _torch_call(step)
    lines += [f"{target.name}.copy_({_view(value)})" for target, value in program.updates]
    lines.append("return " + graph.returns.format(*map(_view, program.outputs)))
    yield from ("    " + line for line in lines)


def _checks(program: Program) -> Iterator[str]:
    graph = program.graph
    conditions = ["_is_plain_call()", *(["self._built_alike"] if graph.init_args else []), *graph.assumptions]
    yield "try:"
    for given, buffer in zip(graph.inputs, program.inputs, strict=True):
        if given.access != buffer.name:
            yield f"    {buffer.name} = {given.access}"
        strides = "" if given.strides is None else f", {_sizes(buffer.strides)}"
        conditions.append(f"_fits({buffer.name}, torch.{buffer.dtype}, {_sizes(buffer.shape)}{strides})")
    for symbol in graph.symbols:
        source = next(b for b in program.inputs if b.shape and b.shape[0].atom == Sym(symbol.name, symbol.example))
        yield f"    {symbol.name} = {source.name}.shape[0]"
        conditions.append(f"{symbol.least} <= {symbol.name}" + (f" <= {symbol.most}" if symbol.most else ""))
    for updated, _ in program.updates:  # The graph assumes that an update shows through no other tensor.
        if others := [buffer.name for buffer in program.inputs if buffer is not updated]:
            conditions.append(f"_is_apart({updated.name}, {', '.join(others)})")
    yield "    covered = ("
    yield from (f"        {'and ' if k else ''}{condition}" for k, condition in enumerate(conditions))
    yield "    )"
    yield "except (AttributeError, LookupError, TypeError, RuntimeError):"
    yield "    covered = False"


def _sizes(sizes: Shape) -> str:
    return f"({', '.join(map(spell, sizes))}{',' if len(sizes) == 1 else ''})"


def _allocation(buffer: Buffer, program: Program) -> str:
    for like in program.inputs:
        if (like.shape, like.strides, like.dtype) == (buffer.shape, buffer.strides, buffer.dtype):
            return f"torch.empty_like({like.name})"
    return f'torch.empty({_sizes(buffer.shape)}, dtype=torch.{buffer.dtype}, device="{program.graph.device}")'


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
    if dense and Buffer("", "", view.shape, view.strides).span == buffer.span:
        return f"{buffer.name}.view({_sizes(view.shape)})"
    return f"{buffer.name}.as_strided({_sizes(view.shape)}, {_sizes(view.strides)}{start})"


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
    if not call.node.returns_many:
        return [f"{call.writes[0].name} = {text}.contiguous()" if call.writes else text]
    names = [b.name if b else "_" for b in call.results]
    return [
        f"{', '.join(names)}{',' if len(names) == 1 else ''} = {text}",
        *(f"{b.name} = {b.name}.contiguous()" for b in call.writes),
    ]
