"""Encodes a graph from AOTAutograd, for inference or one half of training, as a `Graph`, which is plain data."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef

from agent_runtime.contracts.graph import GRAPH_VERSION, Alias, Graph, Input, Node, Size, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.frontend.nodes import NodeEncoder, tensor_literal
from gpu_runner.compiler.frontend.symbols import Symbols, UnknownSizeError
from gpu_runner.compiler.lowering.nodes import is_tensor, map_leaves
from gpu_runner.problem.memory import dtype_name

Role = Literal["argument", "parameter", "buffer"]
_MARKS = {"argument": "", "parameter": "@", "buffer": "@@"}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
aten = torch.ops.aten
_POSITIONS = {
    aten.slice.Tensor: "start",
    aten.slice_scatter.default: "start",
    aten.select.int: "index",
    aten.select_scatter.default: "index",
}
"""The arguments that count from the end if they are negative."""


class ObstacleError(NoKernelError):
    """Some operators cannot be plain data. `sources` names the nodes of Dynamo's graph that they come from."""

    def __init__(self, message: str, sources: set[str | None]) -> None:
        super().__init__(message)
        self.sources = sources


class Origin(NamedTuple):
    """What an input is to the user's model."""

    name: str
    role: Role = "argument"


def encode_aten(
    module: fx.GraphModule, device: str, origins: Sequence[Origin], orders: Mapping[int, tuple[int, ...]]
) -> Graph:
    """Encodes a graph. `origins` has an entry for each input. `orders` gives the order in memory of the axes of eager's
    outputs, which a decomposition may have changed. Raises `NoKernelError` if the graph cannot be plain data."""
    try:
        return AtenEncoder(module, device, origins).graph(orders)
    except UnknownSizeError:
        raise NoKernelError("a size or a number depends on the data") from None


def order_of(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns a tensor's axes from the outermost in memory to the innermost, or None if it has gaps or overlaps."""
    shape, strides = ([_example(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    long = sorted((axis for axis, n in enumerate(shape) if n != 1), key=lambda axis: -strides[axis])
    step = 1
    for axis in reversed(long):
        if strides[axis] != step and 0 not in shape:
            return None
        step *= shape[axis]
    rest = iter(long)
    return tuple(axis if n == 1 or 0 in shape else next(rest) for axis, n in enumerate(shape))


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _example(size: Any) -> int:
    """Returns a size's value in the traced call, without adding a guard as `int` would."""
    if (value := size.node.hint if isinstance(size, torch.SymInt) else size) is None:
        raise UnknownSizeError
    return int(value)


class AtenEncoder(NodeEncoder):
    def __init__(self, module: fx.GraphModule, device: str, origins: Sequence[Origin]) -> None:
        self.module, self.device, self.symbols = module, device, Symbols()
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.names: dict[fx.Node, str] = {}
        self.origins, self.bases = origins, dict[StorageWeakRef, fx.Node]()
        self._guarded: set[Any] = set()
        for k, (node, origin) in enumerate(zip(self.placeholders, origins, strict=True)):
            # No node's name has a colon, and the kernel's text drops it with the number.
            self.names[node] = f"{_MARKS[origin.role]}{re.sub(r'[^A-Za-z0-9]+', '_', origin.name)}:{k}"
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                self.symbols.declare(value, f"args[{k}]")
        for node in module.graph.nodes:
            if isinstance(value := node.meta.get("val"), Tensor) and is_strided(value):
                self.bases.setdefault(memory_of(node), node)

    def graph(self, orders: Mapping[int, tuple[int, ...]]) -> Graph:
        inputs = [
            self._input(node, node.meta["val"], f"args[{k}]", self.origins[k].role == "argument")
            for k, node in enumerate(self.placeholders)
            if isinstance(node.meta.get("val"), Tensor)
        ]
        nodes, updates, obstacles = list[Node](), {}, dict[str | None, str]()
        for node in _with_scalars_first(self.module.graph):
            try:
                if node.op == "get_attr" and isinstance(tensor := getattr(self.module, str(node.target)), Tensor):
                    inputs.append(self._input(node, tensor, tensor_literal(tensor), is_argument=False))
                elif node.target is aten.copy_.default and node.args[0] in self.placeholders:
                    self.names[node] = self._name(node.args[0])
                    updates[self._name(node)] = self._name(node.args[1])
                elif node.op == "call_function":
                    nodes += self._call(node)
            except NoKernelError as error:
                obstacles.setdefault(next((source.name for source in node.meta.get("from_node", ())), None), str(error))
        if obstacles:
            raise ObstacleError(next(iter(obstacles.values())), set(obstacles))
        results = self._results(orders)
        return Graph(
            version=GRAPH_VERSION,
            device=self.device,
            symbols=tuple(self.symbols.found),
            inputs=tuple(inputs),
            nodes=tuple(nodes),
            updates=updates,
            parameters=(),
            **results,
        )

    def _call(self, node: fx.Node) -> list[Node]:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise NoKernelError(f"it calls {node.target}, which takes an operator or a graph as an argument")
        if not (encoded := self._node(node)):
            return []
        if node.target is torch.ops.prims.convert_element_type.default:
            args = {"self": encoded.args["a"], "dtype": encoded.args["dtype"]}
            return [encoded.model_copy(update={"op": "aten._to_copy.default", "args": args, "keywords": ("dtype",)})]
        if encoded.op.startswith("aten.as_strided"):
            return [self._as_strided(node, encoded)]
        if node.target in _POSITIONS:
            self._guard_position(node, list(encoded.args).index(_POSITIONS[node.target]), encoded.args["dim"])
        return self._with_eager_layouts(node, encoded) if _sees_layouts(node.target) else [encoded]

    def _as_strided(self, node: fx.Node, encoded: Node) -> Node:
        """Its strides refer to eager's memory. Only an input has that for certain."""
        source: Any = node.args[0]
        if node.target is aten.as_strided.default and _is_same_view(source.meta["val"], node.meta["val"]):
            return encoded.model_copy(update={"op": "aten.alias.default", "args": {"self": encoded.args["self"]}})
        if source.op != "placeholder":
            raise NoKernelError("it calls as_strided on a result, which a kernel may lay out in another way")
        return encoded

    def _guard_position(self, node: fx.Node, place: int, dim: int) -> None:
        """A lowering resolves a negative position as in the traced call, so other calls must be on the same side."""
        tensor, position = fx.map_arg((node.args[0], (*node.args, None, None)[place]), lambda arg: arg.meta["val"])
        if position is not None and position < 0:  # type: ignore[operator]
            bool(position + tensor.shape[dim] < 0)  # type: ignore[operator,union-attr]

    def _with_eager_layouts(self, node: fx.Node, encoded: Node) -> list[Node]:
        """Has PyTorch make each dense operand contiguous in eager's order of axes. Mostly it is so already."""
        before: list[Node] = []
        renamed: dict[str, str] = {}

        def then(op: str, args: dict[str, Any], like: Value, axes: Sequence[int]) -> dict[str, str]:
            shape = tuple(like.shape[axis] for axis in axes)
            result = like.model_copy(update={"name": f"{node.name}_operand_{len(before)}", "shape": shape})
            before.append(Node(op=op, args=args, results=(result,), line=encoded.line, file=encoded.file))
            return {"tensor": result.name}

        for source in node.all_input_nodes:
            tensor = source.meta.get("val")
            if source.op != "placeholder" and isinstance(tensor, Tensor) and (order := order_of(tensor)):
                value, axes = self._value(self._name(source), tensor), range(len(order))
                turned = then("aten.permute.default", {"self": {"tensor": value.name}, "dims": [*order]}, value, order)
                dense = then("aten.contiguous.default", {"self": turned}, value, order)
                back = then("aten.permute.default", {"self": dense, "dims": [*map(order.index, axes)]}, value, axes)
                renamed[value.name] = back["tensor"]

        def rename(leaf: Any) -> Any:
            return {"tensor": renamed.get(leaf["tensor"], leaf["tensor"])} if is_tensor(leaf) else leaf

        args = {name: map_leaves(arg, rename) for name, arg in encoded.args.items()}
        return [*before, encoded.model_copy(update={"args": args})]

    def _argument(self, given: Any) -> Any:
        """A float or a bool that follows from sizes becomes a constant, with a guard."""
        value = given.meta.get("val") if isinstance(given, fx.Node) else None
        if isinstance(value, torch.SymFloat | torch.SymBool | float | bool) and not has_free_unbacked_symbols(value):
            given = guard_scalar(value)
        return super()._argument(given)

    def _input(self, node: fx.Node, tensor: Tensor, access: str, is_argument: bool) -> Input:
        is_plain = node.op == "get_attr" or order_of(tensor) == tuple(range(tensor.dim()))
        value, strides = self._value(self._name(node), tensor), tuple(map(self._size, tensor.stride()))
        # Strides that are symbols of their own may differ from the traced ones.
        is_contiguous = is_plain and (node.op == "get_attr" or self._is_contiguous(tensor))
        return Input(value=value, access=access, strides=None if is_contiguous else strides, is_argument=is_argument)

    def _is_contiguous(self, tensor: Tensor) -> bool:
        step: Any = 1
        for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
            if self._size(size) != 1 and self._size(stride) != self._size(step):
                return False
            step = step * size
        return True

    def _results(self, eager_orders: Mapping[int, tuple[int, ...]]) -> dict[str, Any]:
        """An output that shares its memory, or fills only part of it, is a view of its base, which is computed."""
        results: Any = self.module.graph.output_node().args[0]
        tensors = [r for r in results if isinstance(r, fx.Node) and isinstance(r.meta.get("val"), Tensor)]
        sharers = Counter(map(memory_of, dict.fromkeys(tensors)))
        outputs: list[str] = []
        aliases: dict[int, Alias] = {}
        orders: dict[int, tuple[int, ...]] = {}
        computed: dict[fx.Node, int] = {}

        def compute(node: fx.Node, order: tuple[int, ...] | None) -> int:
            if order is None:
                raise NoKernelError(f"it returns a view of {node.target}'s result, which has gaps")
            if node not in computed:
                computed[node] = len(outputs)
                orders.update({len(outputs): order} if list(order) != sorted(order) else {})
                outputs.append(self._name(node))
            return computed[node]

        def position(k: int, node: fx.Node) -> int:
            value, base = node.meta["val"], self.bases[memory_of(node)]
            if base.op != "placeholder" and sharers[memory_of(node)] == 1 and (order := order_of(value)) is not None:
                return compute(node, eager_orders.get(k, order))
            whole = base.meta["val"]
            if value.element_size() != whole.element_size() or value.is_conj() or value.is_neg():
                raise NoKernelError("it returns a view that reinterprets another tensor")
            if node is base and base.op != "placeholder":
                return compute(base, order_of(whole))
            alias = Alias(
                base=self._name(base) if base.op == "placeholder" else compute(base, order_of(whole)),
                dtype=dtype_name(value.dtype),
                shape=tuple(map(self._size, value.shape)),
                strides=tuple(map(self._size, value.stride())),
                offset=self._size(value.storage_offset() - whole.storage_offset()),
                is_base=self._name(node) == self._name(base),
            )
            aliases[len(outputs)] = alias
            outputs.append(self._name(base))
            return len(outputs) - 1

        printed = [
            f"{{{position(k, result)}}}" if result in tensors else self._number(result)
            for k, result in enumerate(results)
        ]
        return {"outputs": tuple(outputs), "returns": f"[{', '.join(printed)}]", "aliases": aliases, "orders": orders}

    def _number(self, result: Any) -> str:
        value = result.meta.get("val") if isinstance(result, fx.Node) else result
        if isinstance(value, _NUMBERS):
            return self.symbols.formula(value.node.expr)
        if (text := literal(value)) is None:
            raise NoKernelError(f"it returns a {type(value).__name__}")
        return text

    def _name(self, node: Any) -> str:
        return self.names.get(node) or super()._name(node)

    def _value(self, name: str, tensor: Tensor) -> Value:
        if not is_strided(tensor):
            raise NoKernelError("it has a sparse, nested or quantized tensor")
        value = super()._value(name, tensor)
        for size in tensor.shape:
            if isinstance(size, torch.SymInt) and size.node.expr not in self._guarded:
                self._guarded.add(size.node.expr)
                bool(size >= 1)  # This adds a guard. A size such as `length - 2` may be 0, which no kernel serves.
        return value if tensor.device.type == self.device else value.model_copy(update={"device": tensor.device.type})

    def _size(self, size: Any) -> Size:
        return self.symbols.size(size)


def _with_scalars_first(graph: fx.Graph) -> list[fx.Node]:
    """Dynamic floats arrive as float64 scalars, which PyTorch works on. Up front, that splits no native call."""
    early: dict[fx.Node, None] = {}
    for node in graph.nodes:
        values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
        is_scalar = all(value.dim() == 0 for value in values if isinstance(value, Tensor))
        is_double = any(value.dtype == torch.float64 for value in values if isinstance(value, Tensor))
        is_pure = node.op == "call_function" and not node.is_impure() and not _sees_layouts(node.target)
        is_ready = all(each in early or isinstance(each.meta.get("val"), _NUMBERS) for each in node.all_input_nodes)
        is_wanted = is_double or node.target is aten.scalar_tensor.default
        if node.op == "placeholder" or (is_scalar and is_pure and is_ready and is_wanted):
            early[node] = None
    return [*early, *(node for node in graph.nodes if node not in early)]


def _sees_layouts(op: Any) -> bool:
    """Random numbers are drawn in the order of memory, and a custom operator may count on `contiguous()`."""
    if not isinstance(op, torch._ops.OpOverload):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()
    return is_random or op.namespace not in ("aten", "prims", "fusewright")


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    def layout(tensor: Tensor) -> str:
        steps = [(n, step if _example(n) != 1 else 0) for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
        return str((steps, tensor.storage_offset()))

    return layout(a) == layout(b)


def memory_of(node: fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())
