"""Exports one use of a layer as a graph."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_flatten, tree_map_only

from agent_runtime.errors import NoKernelError
from fusewright.model.calls import TensorSpec, Use
from fusewright.model.layers.sizes import BATCH, LENGTH, Size, Sizes
from fusewright.model.swaps import is_patched
from gpu_runner.compiler.frontend.capture import quiet, without_own_hooks
from gpu_runner.compiler.frontend.guards.assumptions import argument_paths, literal, scalar_assumptions
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.problem.cases import resized
from gpu_runner.problem.loading import describe, tensors_in
from gpu_runner.problem.results import dense_order, tuple_text

MOST_OPERATORS = 60
"""The most operators in one kernel, not counting views. A larger layer is taken in parts."""


@dataclass(frozen=True)
class Argument:
    path: str
    """An expression in `args` and `kwargs`."""
    node: Node
    seen: TensorSpec
    sizes: tuple[Size, ...]
    order: tuple[int, ...] | None
    """The axes from the outermost in memory to the innermost. None if there are gaps or repeats."""


@dataclass(frozen=True)
class Trace:
    use: Use
    nodes: list[Node]
    arguments: list[Argument]
    weights: dict[Node, tuple[str, Tensor]]
    """Each weight, with its dotted name in the layer."""
    literals: dict[Node, Tensor]
    outputs: list[tuple[Node, tuple[int, ...]]]
    """Each output, with the order of its axes in memory."""
    returns: str
    """What `forward` returns, with `{}` for each output."""
    sizes: Sizes
    conditions: list[str]
    """The conditions that the constant arguments must meet."""
    settings: list[str]


def trace(use: Use, free: Sequence[str], least_batch: int) -> Trace:
    """Exports the layer. `free` names the sizes that may vary. Raises `NoKernelError`."""
    if use.obstacle or is_patched(use.layer):
        raise NoKernelError(use.obstacle or "its forward has been replaced")
    with isolated(use.layer):
        args, kwargs = use.arguments()
        settings = Guards(use.layer, args, kwargs, {})
        both, names = list(use.arguments()), ("args", "kwargs")
        tensors = tensors_in(both)
        returned = _rehearsed(use.layer, *both)
        leading = next((len(t) for t in tensors if t.dim() > 1), None) if BATCH in free else None
        batched = [t.dim() > 1 and len(t) == leading for t in tensors]
        # Export takes a size of 1 for a constant.
        example = [resized(t, 2) if grow and len(t) == 1 else t for t, grow in zip(tensors, batched, strict=True)]
        shapes = [{k: Dim.AUTO for k, n in enumerate(t.shape) if n > 1 and free} for t in example]
        program = torch.export.export(_Flat(use), (example,), dynamic_shapes=(shapes,))
    signature, graph = program.graph_signature, program.graph
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise NoKernelError("it updates its own state")
    inputs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    given = [node for node, spec in inputs.items() if spec.kind == InputKind.USER_INPUT]
    nodes = _needed(graph)
    weights, literals = {}, {}
    for node, spec in inputs.items():
        if spec.kind == InputKind.USER_INPUT or not node.users:
            continue
        if all(user.target == torch.ops.aten.lift_fresh_copy.default for user in node.users):
            literals[node] = program.constants[str(spec.target)]
        else:
            weights[node] = _weight(use.layer, str(spec.target))
    sizes = Sizes(given, batched, tensors, LENGTH in free and not any(map(_has_windows, nodes)), least_batch)
    arguments = [
        Argument(path, node, seen, sizes.of(node), dense_order(tensor))
        for path, node, seen, tensor in zip(
            argument_paths(both, names),
            given,
            (s for s in use.leaves if isinstance(s, TensorSpec)),
            tensors,
            strict=True,
        )
    ]
    results = zip(graph.output_node().args[0], tensors_in(returned), strict=True)
    outputs = [(node, dense_order(tensor) or tuple(range(tensor.dim()))) for node, tensor in results]
    calls = list(scalar_assumptions(both, names))
    state = settings.conditions(t for _, t in weights.values())
    return Trace(use, nodes, arguments, weights, literals, outputs, _template(returned), sizes, calls, state)


@contextlib.contextmanager
def isolated(layer: nn.Module) -> Iterator[None]:
    """Sets up for running a layer on made-up inputs, and turns any failure into a `NoKernelError`."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # Its one fused operator hides the arithmetic.
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.no_grad(), quiet(), without_own_hooks(layer), torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(0)
            yield
    except NoKernelError:
        raise
    except Exception as error:  # noqa: BLE001  Neither export nor a user's code has one error type.
        raise NoKernelError(f"it cannot be captured as one graph ({describe(error, alone=False)[:200]})") from None
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


class _Flat(nn.Module):
    def __init__(self, use: Use) -> None:
        super().__init__()
        self.layer = use.layer
        self.rebuilt = use.filled

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.rebuilt(tensors)
        return tensors_in(self.layer(*args, **kwargs))


def _rehearsed(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """Calls the layer and returns its result. Raises `NoKernelError` if the call has a side effect."""
    tensors = tensors_in([args, kwargs])
    own = [*layer.parameters(), *layer.buffers()]
    mine = [t for t in (*tensors, *own) if not t.is_inference()]

    def state() -> list[Any]:
        random = [torch.get_rng_state(), *(torch.cuda.get_rng_state(t.device) for t in tensors[:1] if t.is_cuda)]
        return [[t._version for t in mine], [bytes(s.numpy()) for s in random], repr(tree_flatten([args, kwargs])[1])]

    before = state()
    returned = layer(*args, **kwargs)
    effects = ("writes to its input", "draws random numbers", "changes a list or dictionary that it is given")
    for effect, was, now in zip(effects, before, state(), strict=True):
        if was != now:
            raise NoKernelError(f"it {effect}")
    results = [t.untyped_storage().data_ptr() for t in tensors_in(returned)]
    if not (results and tensors) or set(results) & {t.untyped_storage().data_ptr() for t in (*tensors, *own)}:
        raise NoKernelError("it returns what it was given" if results and tensors else "it takes or returns no tensor")
    return returned


def _template(value: Any) -> str:
    if type(value) is Tensor:
        return "{}"
    if type(value) in (tuple, list):
        items = [_template(item) for item in value]
        return f"[{', '.join(items)}]" if isinstance(value, list) else tuple_text(items)
    if type(value) is dict and all(isinstance(key, str) and key.isidentifier() for key in value):
        return "{{" + ", ".join(f"{key!r}: {_template(item)}" for key, item in value.items()) + "}}"
    if value is None or isinstance(value, bool):  # A number could be one of the sizes.
        return str(literal(value))
    raise NoKernelError(f"it returns a {type(value).__name__}")


def _needed(graph: torch.fx.Graph) -> list[Node]:
    """Returns the nodes, less export's checks on sizes and types, which the binding makes. Refuses checks on values."""
    aten = torch.ops.aten
    if any(node.meta.get("unbacked_bindings") or "_assert_async" in str(node.target) for node in graph.nodes):
        raise NoKernelError("what it does depends on the values of its inputs")
    for node in reversed(graph.nodes):
        is_check = node.target in (aten._assert_tensor_metadata.default, aten._assert_scalar.default)
        is_size = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool) and not node.users
        if node.op == "call_function" and (is_check or is_size):
            graph.erase_node(node)
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    count = sum(isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view for node in nodes)
    if count > MOST_OPERATORS:
        raise NoKernelError(f"it has {count} operators, and one kernel takes up to {MOST_OPERATORS}")
    return nodes


def _has_windows(node: Node) -> bool:
    """Whether the operator slides a window over an image. Such a kernel is made for one image size."""
    return any(word in str(node.target) for word in ("aten.conv", "pool", "upsample"))


def _weight(layer: nn.Module, target: str) -> tuple[str, Tensor]:
    name = target.removeprefix("layer.")
    with contextlib.suppress(AttributeError):
        tensor: Any = functools.reduce(getattr, name.split("."), layer)
        if type(tensor) in (Tensor, nn.Parameter):
            return name, tensor
    raise NoKernelError("it reads a tensor that is not a plain attribute of it")


def at_batch(trace: Trace, batch: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns made-up arguments like the example's, with another batch size."""
    given = iter(trace.arguments)
    args, kwargs = tree_map_only(
        Tensor, lambda t: resized(t, batch) if BATCH in next(given).sizes[:1] else t, trace.use.arguments()
    )
    return args, kwargs
