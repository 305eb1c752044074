"""Prints the guards of kernel.py, which decide whether a call is one that the kernel was checked for."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.backends.base import RUNTIME, Support, copied_from
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.backends.surroundings import copied, fallback_support, joined
from gpu_runner.compiler.ir.index import Sym, print_index
from gpu_runner.compiler.ir.lazy import Shape
from gpu_runner.compiler.passes.fuse import Program
from gpu_runner.problem.frameworks import FRAMEWORKS

_GUARDS = """def _fits(tensor, dtype, shape, strides=None):
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype is dtype
        and tensor.shape == shape
        and {on_device}
        and tensor.layout is torch.strided
        and (tensor.is_contiguous() if strides is None else tensor.stride() == strides)
        and not tensor.is_neg(){gradients}
    )


def _is_plain_call():
    \"\"\"No autocast, tracing, vmap, forward-mode AD or function mode, none of which can see into a kernel.\"\"\"
    return not (
        torch.is_autocast_enabled("{device}")
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(m).__name__ != "DeviceContext" for m in torch.overrides._get_current_function_mode_stack())
        )
    )"""
_NO_GRADIENTS = "\n        and not (tensor.requires_grad and torch.is_grad_enabled())"
_LAYER = re.compile(r"\bself(\._modules\['\w+'\])+")

_CONSTRUCTOR = """    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._made_from = args, kwargs
        given = inspect.signature(Model.__init__).bind(self, *args, **kwargs)
        given.apply_defaults()
        made_for = {init_args}
        texts = {{name: (repr(given.arguments[name]), repr(value)) for name, value in made_for.items()}}
        self._other_arguments = {{name: pair for name, pair in texts.items() if pair[0] != pair[1]}}
        self._built_alike = not self._other_arguments

"""
_ON_DEVICE = {"cpu": "tensor.is_cpu", "cuda": "tensor.get_device() == torch.cuda.current_device()"}
_ON_DEVICE["npu"] = "tensor.get_device() == torch.npu.current_device()"


def guard_support(program: Program, methods: str) -> Support:
    """Returns the functions that the guards in `methods` call."""
    graph = program.graph
    imports = ["import inspect"] if graph.init_args else []
    imports += ["import math"] if re.search(r"(?<![\w.])math\.", methods) else []
    if framework := FRAMEWORKS.get(graph.framework):
        return joined(Support(tuple(imports), framework.fits), fallback_support(graph))
    refusal = "" if graph.trains else _NO_GRADIENTS
    own = _GUARDS.format(on_device=_ON_DEVICE[graph.device], device=graph.device, gradients=refusal)
    probe = copied("triton_probe") if "_can_launch()" in methods else Support()
    return joined(Support(tuple(imports), own), checks_for(methods), probe, fallback_support(graph))


def _untrained(program: Program) -> list[str]:
    """Names the float inputs whose gradients the kernel cannot give."""
    pairs = zip(program.graph.inputs, program.inputs, strict=True)
    return [buffer.name for given, buffer in pairs if "float" in buffer.dtype and not given.requires_grad]


def checks_for(code: str) -> Support:
    """Returns the parts of checks.py that `code` needs. A part uses only those before it."""
    whole, needed = copied_from(RUNTIME / "checks.py"), list[str]()
    for part in reversed(whole.definitions.split("\n\n\n")):
        defined = re.findall(r"^(?:def )?(\w+)", part, re.MULTILINE)
        if any(re.search(rf"(?<![\w.]){name}\b", "\n".join([code, *needed])) for name in defined):
            needed.insert(0, part)
    text = "\n\n\n".join(needed)
    return Support(tuple(line for line in whole.imports if re.search(rf"\b{line.split()[-1]}\b", text)), text)


def with_layers_named(conditions: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns statements that give each layer a local name, and the conditions rewritten to use them."""
    names: dict[str, str] = {}

    def local(found: re.Match[str]) -> str:
        name = "_layer_" + "_".join(re.findall(r"'(\w+)'", found[0]))
        while names.setdefault(name, found[0]) != found[0]:
            name += "_"
        return name

    shortened = [_LAYER.sub(local, condition) for condition in conditions]
    return [f"{name} = {path}" for name, path in names.items()], shortened


def method_of(graph: Graph) -> str:
    return FRAMEWORKS[graph.framework].method if graph.framework in FRAMEWORKS else "forward"


def variant_method(graph: Graph, number: int) -> str:
    return f"_forward_{number}" if number else method_of(graph)


def signature(graph: Graph) -> str:
    return graph.passed


def guarded_methods(
    program: Program, body: Callable[[Program], Iterable[str]], reference: str, uses_triton: bool = False
) -> str:
    """Prints the methods of `ModelNew`, one for each variant of the program. A call that fails a method's guard goes on
    to the next method, and from the last to `reference`."""
    given, methods = signature(program.graph), []
    for k, variant in enumerate((program, *program.variants)):
        otherwise = [f"return self.{variant_method(program.graph, k + 1)}({given})"]
        if k == len(program.variants):
            otherwise = ["_fall_back(self, locals())", f"return {reference}"]
        lines = [*_checks(variant, uses_triton), "if not covered:", *indented(otherwise), *body(variant)]
        methods.append("\n    ".join([*program.graph.head(variant_method(program.graph, k)), *lines]))
    constructor = _CONSTRUCTOR.format(init_args=program.graph.init_args) if program.graph.init_args else ""
    return constructor + textwrap.indent("\n\n".join(methods), "    ")


def served_sizes(graph: Graph) -> str:
    ranges = [
        f"{s.name} is {s.example} (less only in an emulator)"
        if s.pinned
        else f"{s.name} from {s.least}{f' to {s.most}' if s.most else ' up'}, tuned at {s.example}"
        for s in graph.symbols
        if s.hinted or s.pinned or s.is_batch
    ]
    ranges += graph.size_conditions
    if graph.variants:
        ranges.append(f"{len(graph.variants)} other set(s) of shapes")
    return "; ".join(ranges) or "fixed"


def _checks(program: Program, uses_triton: bool) -> Iterator[str]:
    graph = program.graph
    in_torch = graph.framework not in FRAMEWORKS
    layers, texts = with_layers_named([*(given.access for given in graph.inputs), *graph.assumptions])
    accesses, assumptions = texts[: len(graph.inputs)], texts[len(graph.inputs) :]
    conditions = ["not _build_failures", *(["_is_plain_call()"] if in_torch else [])]
    if graph.init_args:
        conditions.append("self._built_alike")
    conditions += assumptions
    yield "try:"
    yield from indented(layers)
    for given, access, buffer in zip(graph.inputs, accesses, program.inputs, strict=True):
        if access != buffer.name:
            yield f"    {buffer.name} = {access}"
        strides = "" if given.strides is None else f", {print_shape(buffer.strides)}"
        dtype = f"torch.{buffer.dtype}" if in_torch else f'"{buffer.dtype}"'
        conditions.append(f"_fits({buffer.name}, {dtype}, {print_shape(buffer.shape)}{strides})")
    for symbol in graph.symbols:
        yield f"    {symbol.name} = {symbol.formula or read_off(Sym(symbol.name, symbol.example), program)}"
        conditions.append(f"{symbol.least} <= {symbol.name}" + (f" <= {symbol.most}" if symbol.most else ""))
    conditions += graph.size_conditions
    if pins := [f"{symbol.name} == {symbol.example}" for symbol in graph.symbols if symbol.pinned]:
        # `_fits` admits a CPU tensor only in an emulator. On the hardware, no smaller size has been checked.
        conditions.append(
            f"({' and '.join(pins)} or {program.inputs[0].name}.is_cpu)  # Only an emulator's tensors are."
        )
    if graph.trains and (untrained := _untrained(program)):
        needed = " or ".join(f"{name}.requires_grad" for name in untrained)
        conditions.append(f"not (({needed}) and torch.is_grad_enabled())")
    assigned = graph.training.assignments if graph.training else {}
    updated = [b.name for given, b in zip(graph.inputs, program.inputs, strict=True) if given.value.name in assigned]
    updated += [old.name for old, _ in program.updates]
    if updated and len(program.inputs) > 1:  # The graph assumes that an update shows through no other tensor.
        others = [buffer.name for buffer in program.inputs if buffer.name not in updated]
        conditions.append(f"_are_apart([{', '.join(updated)}], [{', '.join(others)}])")
    if uses_triton and graph.device == "cuda":
        conditions.append("_can_launch()")
    yield "    covered = ("
    yield from (f"        {'and ' if k else ''}{condition}" for k, condition in enumerate(conditions))
    yield "    )"
    # Without CUDA, asking for the current GPU raises an AssertionError.
    yield "except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError):"
    yield "    covered = False"


def read_off(symbol: Sym, program: Program) -> str:
    """Prints how to get the symbol from the first dimension that is linear in it. `_fits` checks the others."""
    for buffer in program.inputs:
        for dim, size in enumerate(buffer.shape):
            terms = dict(size.terms)
            rest, step = terms.pop((), 0), terms.pop((symbol,), 0)
            if step and not terms:
                value = f"({buffer.name}.shape[{dim}] - {rest})" if rest else f"{buffer.name}.shape[{dim}]"
                return value if step == 1 else f"{value} // {step}"
    raise AssertionError(f"no shape gives {symbol.name}")


def print_shape(sizes: Shape) -> str:
    return f"({', '.join(map(print_index, sizes))}{',' if len(sizes) == 1 else ''})"
