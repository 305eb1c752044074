"""Exports a module with dynamic leading dimensions where that is provably safe, and with fixed ones otherwise."""

import ast
import contextlib
import copy
import inspect
import itertools
import linecache
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from agent_runtime.contracts.graph import GRAPH_VERSION, Graph
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.attention import with_library_attention
from gpu_runner.compiler.frontend.decompositions import decomposed, decompositions
from gpu_runner.compiler.frontend.encode import Encoder, NeedsFixedShapesError
from gpu_runner.compiler.frontend.guards.assumptions import argument_paths, literal, scalar_assumptions, signature_of
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.layouts import Layout, layouts_of
from gpu_runner.problem.cases import copied, resized
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.hollow import is_hollow
from gpu_runner.problem.loading import describe, tensors_in


def capture(
    model: torch.nn.Module,
    inputs: list[Any],
    device: str,
    init_args: Sequence[Any] | None = None,
    module_globals: Mapping[str, Any] | None = None,
    emulated: bool = False,
) -> Graph:
    """Exports `model` with its guards, and leaves it unchanged. The kernel checks `init_args` only if given.
    If the target is `emulated`, the graph is meant for a GPU although it is exported on the CPU."""
    for_gpu = emulated or device != "cpu"
    parameters, names = signature_of(model.forward, len(inputs)), module_globals or {}
    with torch.no_grad(), quiet(), without_own_hooks(model):
        whole = _capture(model, inputs, parameters, names, for_gpu)
        # Where a batch of one takes another path, as `squeeze()` does, it gets a graph of its own.
        single = None
        if whole.single:
            with contextlib.suppress(Exception):  # The model itself may refuse one, as BatchNorm does in training.
                single = _capture(model, whole.single, parameters, names, for_gpu, dynamic=False)
    common: dict[str, Any] = {"version": GRAPH_VERSION, "device": device, "parameters": parameters}
    common["init_args"] = None if init_args is None else bound_arguments(model, init_args)
    common["namespace"] = namespace_of(names)
    return Graph(**common, **whole.fields, variants=(Graph(**common, **single.fields),) if single else ())


class _Captured(NamedTuple):
    fields: dict[str, Any]
    single: list[Any] | None = None
    """Inputs with a batch of one, if the graph does not hold for those."""


class _Exported(NamedTuple):
    program: ExportedProgram
    layouts: list[Layout]
    traced: list[Tensor]


def _capture(
    model: torch.nn.Module,
    inputs: list[Any],
    parameters: tuple[str, ...] | None,
    names: Mapping[str, Any],
    for_gpu: bool,
    dynamic: bool = True,
) -> _Captured:
    scalars, paths = list(scalar_assumptions(inputs, parameters)), argument_paths(inputs, parameters)
    try:
        settings = Guards(model, tree_map_only(Tensor, copied, inputs), {}, names)
    except NoKernelError:
        with _state_restored(model):  # If the model fails by itself, that is the error to report.
            model(*tree_map_only(Tensor, copied, inputs))
        raise
    found = None
    # Export has no one error type; fixed shapes get their own try and report.
    with contextlib.suppress(Exception):
        found = _dynamic(model, inputs, paths, settings, for_gpu) if dynamic else None
    try:
        exported, (fields, single) = found or at_fixed_shapes(model, inputs, paths, settings, for_gpu)
    except NoKernelError:
        raise
    except Exception as error:  # noqa: BLE001
        raise NoKernelError(f"torch.export cannot capture forward as one graph: {describe(error)}") from None
    conditions = settings.conditions(tensors_in(exported.program.constants))
    if _makes_floats(exported.program):
        conditions.append(f"torch.get_default_dtype() is {torch.get_default_dtype()}")
    return _Captured(fields | {"assumptions": (*scalars, *conditions)}, single)


def _makes_floats(program: ExportedProgram) -> bool:
    """Returns whether some operator makes floats out of none, so that the default dtype matters."""

    def is_float(node: torch.fx.Node) -> bool:
        return any(tensor.is_floating_point() for tensor in tensors_in(node.meta.get("val")))

    calls = (node for node in program.graph.nodes if node.op == "call_function")
    literals = any("lifted_tensor" in name for name in program.constants)
    return literals or any(is_float(node) and not any(map(is_float, node.all_input_nodes)) for node in calls)


def namespace_of(names: Mapping[str, Any]) -> dict[str, str]:
    """Maps the problem's globals to their import names. It includes those that a function will bind later."""

    def origin(value: Any) -> str:
        if inspect.ismodule(value):
            return value.__name__
        return f"{value.__module__}.{value.__name__}" if inspect.isclass(value) or inspect.isfunction(value) else ""

    tree = ast.parse("".join(linecache.getlines(names["__file__"])) if "__file__" in names else "")
    declared = {name: "" for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    found = {name: origin(value) for name, value in names.items() if not name.startswith("__")}
    return {name: "" if text.startswith(f"{names['__name__']}.") else text for name, text in found.items()} | declared


def bound_arguments(model: Any, init_args: Sequence[Any]) -> str | None:
    given = inspect.signature(model.__init__).bind(*init_args)
    given.apply_defaults()
    # Tensors and objects are left out: what forward reads of them is checked on every call.
    plain = {name: text for name, value in given.arguments.items() if (text := literal(value))}
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in plain.items()) + "}" if plain else None


@contextlib.contextmanager
def without_own_hooks(model: torch.nn.Module) -> Iterator[None]:
    """Sets the model's own hooks aside. They will run around the kernel, so it must not hold them too."""
    hooks = {name: vars(model)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    vars(model).update({name: type(table)() for name, table in hooks.items()})
    try:
        yield
    finally:
        vars(model).update(hooks)


def _export(model: torch.nn.Module, inputs: list[Any], for_gpu: bool, dynamic: bool) -> _Exported:
    # Export takes a size of 1 for a constant, so a batch of one is traced as a batch of two.
    first = next((t for t in tensors_in(inputs) if t.dim()), None)
    grow = dynamic and first is not None and len(first) == 1 and first.dim() > 1
    # Copies, since export would also take one tensor passed twice for one input.
    example = tuple(
        tree_map_only(Tensor, lambda t: resized(t, 2) if grow and t.dim() and len(t) == 1 else copied(t), inputs)
    )
    shapes: Any = ShapesCollection()
    for tensor in tensors_in(example):
        if dynamic and tensor.dim():
            shapes[tensor] = {0: Dim.AUTO}
    torch.fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)  # Or torch 2.11 drops it as unused.
    # cuDNN's and oneDNN's fused forms hide the arithmetic.
    with _state_restored(model), torch.backends.cudnn.flags(enabled=False):
        program = torch.export.export(model, example, dynamic_shapes=shapes if dynamic else None)
        results = (getattr(node, "meta", {}).get("val") for node in program.graph.output_node().args[0])
        traced = [result for result in results if isinstance(result, Tensor)]
        # The tokens only order operators that have effects, and a kernel keeps their order anyway.
        table = with_library_attention(decompositions()) if for_gpu else decompositions()
        program = _remove_effect_tokens(decomposed(program, table))
    return _Exported(program, _eager_layouts(model, program, example), traced)


def _eager_layouts(model: torch.nn.Module, program: ExportedProgram, inputs: Sequence[Any]) -> list[Layout]:
    arguments = tree_map_only(Tensor, copied, inputs)
    state = {**model.state_dict(keep_vars=True), **program.constants, **dict(model.named_buffers())}
    given, specs = iter(tree_leaves(arguments)), program.graph_signature.input_specs
    named = {s.arg.name: next(given) if s.kind == InputKind.USER_INPUT else state.get(str(s.target)) for s in specs}
    with _state_restored(model):
        outputs = tensors_in(model(*arguments))
    return layouts_of(outputs, {name: value for name, value in named.items() if isinstance(value, Tensor)})


def at_fixed_shapes(
    model: torch.nn.Module, inputs: list[Any], paths: list[str], settings: Guards, for_gpu: bool = False
) -> tuple[_Exported, _Captured]:
    exported = _export(model, inputs, for_gpu, dynamic=False)
    encoder = Encoder(exported.program, inputs, paths, settings)
    return exported, _Captured(encoder.fields(exported.layouts, exported.traced))


def _dynamic(
    model: torch.nn.Module, inputs: list[Any], paths: list[str], settings: Guards, for_gpu: bool
) -> tuple[_Exported, _Captured]:
    exported = _export(model, inputs, for_gpu, dynamic=True)
    encoder = Encoder(exported.program, inputs, paths, settings)
    fields = encoder.fields(exported.layouts, exported.traced)
    # Export assumed, without saying so, that no dynamic size is 1. Try each way that could be false.
    open_at_two = [s.name for s in fields["symbols"] if s.least == 2]
    trials = [ones for n in range(len(open_at_two)) for ones in itertools.combinations(open_at_two, n + 1)]
    if len(open_at_two) <= 3 and all(_agrees(model, exported, encoder, dict.fromkeys(ones, 1)) for ones in trials):
        fields["symbols"] = tuple(s.model_copy(update={"least": 1}) if s.least == 2 else s for s in fields["symbols"])
        open_at_two = []
    if any(s.example < s.least for s in fields["symbols"]):
        raise NeedsFixedShapesError("the problem's own batch size is a special case")
    is_special = open_at_two and len(open_at_two) == len(fields["symbols"])
    return exported, _Captured(fields, encoder.resized_inputs(dict.fromkeys(open_at_two, 1)) if is_special else None)


def _agrees(model: torch.nn.Module, exported: _Exported, encoder: Encoder, sizes: Mapping[str, int]) -> bool:
    """Returns whether the graph and the module give the same results at these sizes, with every rank as traced."""
    program, inputs = exported.program, encoder.resized_inputs(sizes)
    known = {**program.state_dict, **program.constants}
    given = iter(tree_leaves(tree_map_only(Tensor, copied, inputs)))
    signature = program.graph_signature
    flat = [
        next(given) if s.kind == InputKind.USER_INPUT else known[str(s.target)].clone() for s in signature.input_specs
    ]
    try:
        wanted = _eager_layouts(model, program, inputs)
        results = zip(signature.output_specs, _SameRanks(program.graph_module).run(*flat), strict=True)
        got = tensors_in([value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT])
        for a, b in zip(got, (layout.output for layout in wanted), strict=True):
            if is_hollow():  # There are no values to compare, so the gates alone will, at a reduced size.
                continue
            a, b = computable(a), computable(b)
            scale = float(b.double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
            slack = 0 if not b.is_floating_point() else 1e-4 if b.element_size() > 2 else 2e-2
            torch.testing.assert_close(a, b, rtol=slack, atol=slack * scale, equal_nan=True)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return all(map(Layout.is_like, exported.layouts, wanted))


class _SameRanks(torch.fx.Interpreter):
    """Runs a graph, and fails if a tensor's rank differs from the traced one, which a kernel keeps. `squeeze` causes
    that, by dropping an axis that has shrunk to 1."""

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(traced := n.meta.get("val"), Tensor) and result.dim() != traced.dim():
            raise ValueError(f"{n.name} has changed its rank")
        return result


@contextlib.contextmanager
def _state_restored(model: torch.nn.Module) -> Iterator[None]:
    """Restores the buffers afterwards, since a forward pass in training mode moves running statistics."""
    saved = [(buffer, copy.deepcopy(buffer)) for buffer in model.buffers()]
    tables = [(layer._buffers, dict(layer._buffers)) for layer in model.modules()]
    try:
        yield
    finally:
        for table, before in tables:
            table.update(before)
        for buffer, value in saved:
            if not torch.equal(computable(buffer), computable(value)):
                buffer.copy_(value)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
