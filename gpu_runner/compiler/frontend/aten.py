"""Encodes the inference graph that AOTAutograd gives torch.compile's back end as a `Graph`, which is plain data."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from agent_runtime.contracts.graph import GRAPH_VERSION, Alias, Graph, Input, Size, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.frontend.nodes import NodeEncoder, tensor_literal
from gpu_runner.compiler.frontend.symbols import Symbols, UnknownSizeError
from gpu_runner.problem.memory import dtype_name

Role = Literal["argument", "parameter", "buffer"]
_MARKS = {"argument": "", "parameter": "@", "buffer": "@@"}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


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
        return _Encoder(module, device, origins).graph(orders)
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


def _example(size: Any) -> int:
    """Returns a size's value in the traced call, without adding a guard as `int` would."""
    if (value := size.node.hint if isinstance(size, torch.SymInt) else size) is None:
        raise UnknownSizeError
    return int(value)


class _Encoder(NodeEncoder):
    def __init__(self, module: fx.GraphModule, device: str, origins: Sequence[Origin]) -> None:
        self.module, self.device, self.symbols = module, device, Symbols()
        self.placeholders = list(module.graph.find_nodes(op="placeholder"))
        self.names: dict[fx.Node, str] = {}
        self.origins = origins
        for k, (node, origin) in enumerate(zip(self.placeholders, origins, strict=True)):
            # No node's name has a colon, and the kernel's text drops it with the number.
            self.names[node] = f"{_MARKS[origin.role]}{re.sub(r'[^A-Za-z0-9]+', '_', origin.name)}:{k}"
            if isinstance(value := node.meta.get("val"), torch.SymInt):
                self.symbols.declare(value, f"args[{k}]")

    def graph(self, orders: Mapping[int, tuple[int, ...]]) -> Graph:
        inputs = [
            self._input(node, node.meta["val"], f"args[{k}]", self.origins[k].role == "argument")
            for k, node in enumerate(self.placeholders)
            if isinstance(node.meta.get("val"), Tensor)
        ]
        nodes, updates = [], {}
        for node in self.module.graph.nodes:
            if node.op == "get_attr" and isinstance(tensor := getattr(self.module, node.target), Tensor):
                inputs.append(self._input(node, tensor, tensor_literal(tensor), is_argument=False))
            elif node.target is torch.ops.aten.copy_.default and node.args[0] in self.placeholders:
                self.names[node] = self._name(node.args[0])
                updates[self._name(node)] = self._name(node.args[1])
            elif node.op == "call_function" and (encoded := self._node(node)):
                nodes.append(encoded)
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
        bases: dict[StorageWeakRef, fx.Node] = {}
        for node in self.module.graph.nodes:
            if isinstance(node.meta.get("val"), Tensor):
                bases.setdefault(_memory(node), node)
        sharers = Counter(map(_memory, dict.fromkeys(tensors)))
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
            value, base = node.meta["val"], bases[_memory(node)]
            if base.op != "placeholder" and sharers[_memory(node)] == 1 and (order := order_of(value)) is not None:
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
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NoKernelError("it has a sparse, nested or quantized tensor")
        value = super()._value(name, tensor)
        return value if tensor.device.type == self.device else value.model_copy(update={"device": tensor.device.type})

    def _size(self, size: Any) -> Size:
        return self.symbols.size(size)


def _memory(node: fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())
