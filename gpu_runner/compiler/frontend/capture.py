"""Exports a module. The sizes that vary are dynamic, and so are its leading dimensions where that is safe."""

import ast
import contextlib
import copy
import functools
import inspect
import itertools
import linecache
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from agent_runtime.contracts.graph import DRAWS_KEYS, GRAPH_VERSION, Graph, Input, Symbol
from agent_runtime.contracts.schedule import Splitting
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.decompositions import decomposed, decompositions
from gpu_runner.compiler.frontend.encode import Encoder, NeedsFixedShapesError
from gpu_runner.compiler.frontend.guards.assumptions import argument_paths, scalar_assumptions
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.joint.halves import with_halves
from gpu_runner.compiler.frontend.joint.inputs import Differentiation, needing_gradients
from gpu_runner.compiler.frontend.layouts import Layout, layouts_of
from gpu_runner.compiler.frontend.sizes.lifting import KEYWORD, Lifting, held_by, taking_inputs
from gpu_runner.compiler.frontend.sizes.moving import Instance, Moving, NotGeneralError, Varying, dimension
from gpu_runner.compiler.frontend.sizes.regions import holds, names_in, with_checked_batches
from gpu_runner.compiler.frontend.sizes.tables import tables_in
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.compiler.lowering.lower import Lowered
from gpu_runner.problem.cases import copied, resized
from gpu_runner.problem.dropout import with_masks
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.hollow import is_hollow
from gpu_runner.problem.keywords import called
from gpu_runner.problem.loading import describe, tensors_in


def capture(
    model: torch.nn.Module,
    inputs: list[Any],
    device: str,
    init_args: Sequence[Any] | None = None,
    module_globals: Mapping[str, Any] | None = None,
    varying: Varying | None = None,
    backward: bool = False,
    static: Collection[int] = (),
) -> Graph:
    """Exports `model` with its guards, and leaves it unchanged. The kernel checks `init_args` only if given. Raises
    `NotGeneralError` if the graph cannot be symbolic in the sizes that are `varying`. With `backward`, the kernel also
    gives the gradients of the float arguments and the trainable parameters. The tensor arguments at the `static`
    positions have no batch."""
    own = Instance(model, inputs, init_args, module_globals or {})
    with torch.no_grad(), quiet(), without_own_hooks(model), generators_restored(device):
        whole = _capture(own, varying, backward, static)
        # Where a batch of one takes another path, as `squeeze()` does, it gets a graph of its own.
        single = None
        if whole.single and not varying:
            with contextlib.suppress(Exception):  # The model itself may refuse one, as BatchNorm does in training.
                single = _capture(own._replace(inputs=whole.single), None, backward, dynamic=False)
    common: dict[str, Any] = {"version": GRAPH_VERSION, "device": device, "is_function": own.is_function}
    common |= {"parameters": own.binding().names, "signature": own.binding().printed()}
    common["namespace"] = namespace_of(own.module_globals)
    return Graph(**common, **whole.fields, variants=(Graph(**common, **single.fields),) if single else ())


class _Captured(NamedTuple):
    fields: dict[str, Any]
    single: list[Any] | None = None
    """Inputs with a batch of one, if the graph does not hold for those."""


class _Exported(NamedTuple):
    program: ExportedProgram
    layouts: list[Layout]
    traced: list[Tensor]


class _Call(NamedTuple):
    """What is exported."""

    model: torch.nn.Module
    inputs: list[Any]
    paths: list[str]
    settings: Guards
    lifting: Lifting | None = None
    differentiation: Callable[[Sequence[Input]], Differentiation] | None = None
    static: Collection[int] = ()
    """The positions of the tensor arguments whose leading size is no batch."""


def _capture(
    own: Instance, varying: Varying | None, backward: bool, static: Collection[int] = (), dynamic: bool = True
) -> _Captured:
    model, inputs, binding = own.model, own.inputs, own.binding()
    scalars, paths = list(scalar_assumptions(binding.arguments)), argument_paths(binding.arguments)
    try:
        with torch.set_grad_enabled(backward):
            given = needing_gradients(inputs) if backward else tree_map_only(Tensor, copied, inputs)
            settings = Guards(model, given, own.module_globals)
    except NoKernelError:
        with state_restored(model):  # If the model fails by itself, that is the error to report.
            called(model, tree_map_only(Tensor, copied, inputs))
        raise
    own, lifting = own._replace(homes=settings.homes), None
    if varying:
        held, known = held_by(model, settings.tensors), settings.conditions(settings.tensors.values())
        moving = Moving(varying, own, [*paths, *(each.paths[0] for each in held)], [*scalars, *known])
        if moving.unstable:
            raise NotGeneralError(f"`{moving.unstable[0]}` depends on the size")
        lifting = Lifting(own, moving, held)
    differentiation = functools.partial(Differentiation, own, settings) if backward else None
    call, found = _Call(model, inputs, paths, settings, lifting, differentiation, static), None
    # Export has no one error type; a fixed batch gets its own try and report.
    with contextlib.suppress(Exception):
        found = _dynamic(call) if dynamic else None
    exported, (fields, single) = found or _at_own_batch(call)
    lifted = [*tensors_in(exported.program.constants), *(each.tensor for each in (lifting.held if lifting else ()))]
    conditions = [*scalars, *settings.conditions(lifted), *fields.get("assumptions", ())]
    if backward or _makes_floats(exported.program):
        conditions.append(f"torch.get_default_dtype() is {torch.get_default_dtype()}")
    rewritten = map(lifting.moving.rewritten, conditions) if lifting else conditions
    fields["assumptions"] = (*binding.on_omitted(), *rewritten)
    fields["init_args"] = lifting.moving.init_args if lifting else own.made_from()
    return _Captured(fields, single)


def _at_own_batch(call: _Call) -> tuple[_Exported, _Captured]:
    try:
        exported = _export(call, dynamic=False)
        return exported, _Captured(_encoded(call, exported)[1])
    except NoKernelError:
        raise
    except Exception as error:  # noqa: BLE001  Export has no one error type.
        cause = describe(error)
        if isinstance(error, UnknownSizeError):
            cause = str(error) or "PyTorch's conditions on its sizes cannot be printed"
    if not call.lifting:
        if call.differentiation:
            raise NoKernelError(f"PyTorch cannot capture forward and backward as one graph: {cause}")
        raise NoKernelError(f"torch.export cannot capture forward as one graph: {cause}")
    _at_own_batch(call._replace(lifting=None))  # If it fails at fixed sizes too, that is the error to report.
    raise NotGeneralError(cause)


def _encoded(call: _Call, exported: _Exported) -> tuple[Encoder, dict[str, Any]]:
    encoder = Encoder(exported.program, call.inputs, call.paths, call.settings, call.lifting)
    fields = encoder.fields(exported.layouts, exported.traced)
    if not call.differentiation:
        return encoder, fields
    differentiation = call.differentiation(fields["inputs"])
    assumptions = tuple(differentiation.conditions())
    with state_restored(call.model), torch.backends.cudnn.flags(enabled=False):
        halves, primals = differentiation.trace(encoder, fields)
    # That trace may have fixed a size, or related two.
    encoder = Encoder(exported.program, call.inputs, call.paths, call.settings, call.lifting)
    fields = encoder.fields(exported.layouts, exported.traced)
    fields |= {"inputs": call.differentiation(fields["inputs"]).inputs, "assumptions": assumptions}
    return encoder, with_halves(fields, halves, primals, encoder.symbols)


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


@contextlib.contextmanager
def without_own_hooks(model: torch.nn.Module) -> Iterator[None]:
    """Sets the model's own hooks aside. They will run around the kernel, so it must not hold them too."""
    hooks = {name: vars(model)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    vars(model).update({name: type(table)() for name, table in hooks.items()})
    try:
        yield
    finally:
        vars(model).update(hooks)


def _export(call: _Call, dynamic: bool) -> _Exported:
    """Exports with the sizes that vary as symbols, and if `dynamic`, with every argument's leading size too."""
    model, lifting = call.model, call.lifting
    moves = lifting.moving.meanings if lifting else {}
    given = zip(call.paths, tensors_in(call.inputs), strict=True)
    free = [dynamic and tensor.dim() > 0 and dimension(path, 0) not in moves for path, tensor in given]
    free = [is_free and k not in call.static for k, is_free in enumerate(free)]
    # Export takes a size of 1 for a constant, so a batch of one is traced as a batch of two.
    first = next((t for t, is_free in zip(tensors_in(call.inputs), free, strict=True) if is_free), None)
    grown = iter(free if first is not None and len(first) == 1 and first.dim() > 1 else [False] * len(free))
    # Copies, since export would also take one tensor passed twice for one input.
    example = tuple(
        tree_map_only(Tensor, lambda t: resized(t, 2) if next(grown) and len(t) == 1 else copied(t), call.inputs)
    )
    axes = [
        [axis for axis in range(tensor.dim()) if dimension(path, axis) in moves or (is_free and not axis)]
        for path, tensor, is_free in zip(call.paths, tensors_in(example), free, strict=True)
    ]
    extras = lifting.extras() if lifting else []
    shapes: Any = ShapesCollection()
    for tensor, own in zip((*tensors_in(example), *extras), (*axes, *(lifting.axes() if lifting else ())), strict=True):
        if own:
            shapes[tensor] = dict.fromkeys(own, Dim.AUTO)
    module, keywords = (lifting.module(), {KEYWORD: extras}) if lifting else (taking_inputs(model, call.inputs), {})
    torch.fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)  # Or torch 2.11 drops it as unused.
    # cuDNN's and oneDNN's fused forms hide the arithmetic.
    with state_restored(model), torch.backends.cudnn.flags(enabled=False):
        program = torch.export.export(module, example, keywords, dynamic_shapes=shapes if len(shapes) else None)
        results = (getattr(node, "meta", {}).get("val") for node in program.graph.output_node().args[0])
        traced = [result for result in results if isinstance(result, Tensor)]
        # The tokens only order operators that have effects, and a kernel keeps their order anyway.
        program = _remove_effect_tokens(decomposed(program, decompositions()))
    return _Exported(program, _eager_layouts(call, program, example), traced)


def _eager_layouts(call: _Call, program: ExportedProgram, inputs: Sequence[Any]) -> list[Layout]:
    model, arguments = call.model, tree_map_only(Tensor, copied, inputs)
    lifted = [each.tensor for each in call.lifting.held] if call.lifting else []
    state = {**model.state_dict(keep_vars=True), **program.constants, **dict(model.named_buffers())}
    state = {name: value for name, value in state.items() if all(value is not tensor for tensor in lifted)}
    given, specs = iter([*tree_leaves(arguments), *lifted]), program.graph_signature.input_specs
    named = {s.arg.name: next(given, 0) if s.kind == InputKind.USER_INPUT else state.get(str(s.target)) for s in specs}
    with state_restored(model), generators_restored(*_devices(arguments)):
        outputs = tensors_in(called(model, arguments))
    return layouts_of(outputs, {name: value for name, value in named.items() if isinstance(value, Tensor)})


def at_fixed_shapes(
    model: torch.nn.Module, inputs: list[Any], paths: list[str], settings: Guards
) -> tuple[_Exported, _Captured]:
    return _at_own_batch(_Call(model, inputs, paths, settings))


def _dynamic(call: _Call) -> tuple[_Exported, _Captured]:
    exported = _export(call, dynamic=True)
    moves = call.lifting.moving.meanings if call.lifting else {}
    if tables := {k for k in tables_in(exported.program, len(call.paths)) if dimension(call.paths[k], 0) not in moves}:
        call = call._replace(static={*call.static, *tables})
        exported = _export(call, dynamic=True)
    encoder, fields = _encoded(call, exported)
    symbols: Sequence[Symbol] = fields["symbols"]
    conditions, batches = fields["size_conditions"], [s.name for s in symbols if s.is_batch]
    own = {s.name: s.example for s in symbols if s.is_batch or s.hinted or s.pinned}
    # Export assumed, without saying so, that no dynamic size is 1. Try each way that could be false.
    open_at_two = [s.name for s in symbols if s.is_batch and s.least == 2]
    from_one = [s.model_copy(update={"least": 1}) if s.name in open_at_two else s for s in symbols]
    trials = (dict.fromkeys(c, 1) for n in range(len(open_at_two)) for c in itertools.combinations(open_at_two, n + 1))
    if len(open_at_two) <= 3 and all(
        holds(from_one, conditions, own | ones) and _agrees(call, exported, encoder, ones) for ones in trials
    ):
        symbols, open_at_two = from_one, []
    if not holds(symbols, conditions, own):
        raise NeedsFixedShapesError("the problem's own batch size is a special case")
    if any(names_in(text) & set(batches) for text in (*conditions, *(s.formula or "" for s in symbols))):
        if _needs_pytorch(fields):
            raise NeedsFixedShapesError("an operator may be lowered only at a fixed batch size")
        # A larger batch repeats rows, and which of two writes to one index wins is undefined.
        may_grow = not any(node.overwrites for node in fields["nodes"])
        if not (symbols := with_checked_batches(symbols, conditions, may_grow) or ()):
            raise NeedsFixedShapesError("it holds at no other batch size")
    single = encoder.resized_inputs(dict.fromkeys(batches, 1)) if batches and open_at_two == batches else None
    return exported, _Captured(fields | {"symbols": tuple(symbols)}, single)


def _needs_pytorch(fields: dict[str, Any]) -> bool:
    """Whether an operator would be left to PyTorch. Lowerings do not see the conditions that relate the sizes."""
    graph = Graph(**fields, device="cpu", parameters=None)
    calls = (call for half in (graph, graph.backward) if half for call in Lowered(half, Splitting()).extern_calls)
    left = (call.node.op for call in calls if not call.why.library)
    # Our own operators wait for the passes that expand them.
    return any(not (graph.training and op.startswith((DRAWS_KEYS, "fusewright."))) for op in left)


def _agrees(call: _Call, exported: _Exported, encoder: Encoder, sizes: Mapping[str, int]) -> bool:
    """Returns whether the graph and the module give the same results at these sizes, with every shape as traced."""
    program, inputs = exported.program, encoder.resized_inputs(sizes)
    known = {**program.state_dict, **program.constants}
    extras = call.lifting.extras() if call.lifting else []
    given = iter([*tree_leaves(tree_map_only(Tensor, copied, inputs)), *extras])
    signature = program.graph_signature
    flat = [
        next(given) if s.kind == InputKind.USER_INPUT else known[str(s.target)].clone() for s in signature.input_specs
    ]
    try:
        with with_masks(_every_other) if call.differentiation else contextlib.nullcontext():
            wanted = _eager_layouts(call, program, inputs)
            results = zip(signature.output_specs, _SameShapes(program.graph_module).run(*flat), strict=True)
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


def _every_other(number: int, tensor: Tensor, p: float) -> Tensor:
    """A dropout mask that is the same for the graph and the module."""
    return (torch.arange(tensor.numel(), device=tensor.device) % 2 == 0).view(tensor.shape)


class _SameShapes(torch.fx.Interpreter):
    """Runs a graph, and fails if a tensor's shape is not the traced formula's, which a kernel goes by. At a size of 1,
    `squeeze` drops an axis, and `x[:2]` has fewer than two rows."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self._sizes: dict[Any, int] = {}

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if isinstance(traced := n.meta.get("val"), Tensor):
            for size, found in zip(traced.shape, result.shape, strict=True):
                if isinstance(size, torch.SymInt) and n.op == "placeholder":
                    self._sizes[size.node.expr] = found
                elif found != (size.node.expr.xreplace(self._sizes) if isinstance(size, torch.SymInt) else size):
                    raise ValueError(f"{n.name} has another shape than the graph says")
        return result


@contextlib.contextmanager
def state_restored(model: torch.nn.Module) -> Iterator[None]:
    """Restores the buffers afterwards, since a forward pass may move running statistics or fill a cache."""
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


def generators_restored(*devices: str) -> contextlib.AbstractContextManager[Any]:
    """Restores the random generators afterwards, so that whatever runs next draws the same numbers."""
    forked: contextlib.AbstractContextManager[Any] = torch.random.fork_rng(
        [torch.cuda.current_device()] if "cuda" in devices and torch.cuda.is_available() else []
    )
    return forked


def _devices(inputs: Sequence[Any]) -> set[str]:
    return {tensor.device.type for tensor in tensors_in(inputs)}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
