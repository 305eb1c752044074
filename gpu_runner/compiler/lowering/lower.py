"""Turns a graph into lazy tensors. An operator with no lowering becomes an extern call, which PyTorch runs."""

import ast
from dataclasses import dataclass
from functools import partial
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from agent_runtime.contracts.schedule import SDPA, ExternOp, Splitting
from gpu_runner.compiler.ir.expr import KINDS, NARROW_INTEGERS, Buffer, rounded
from gpu_runner.compiler.ir.index import Index, Sym, of, product
from gpu_runner.compiler.ir.lazy import Lazy, Shape, UnsupportedError, contiguous, copy_of, pointwise, reshape, view
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.lowering.nodes import leaves, map_leaves, op_of, tensors_of, uses_of
from gpu_runner.compiler.lowering.ops import LIBRARY, LOWERINGS, MOVES, reductions
from gpu_runner.compiler.lowering.ops.attention import result_order
from gpu_runner.compiler.lowering.ops.call import Call, require
from gpu_runner.compiler.lowering.reduce import Reducer
from gpu_runner.compiler.lowering.rounding import observed


@dataclass(frozen=True)
class LazyExternCall:
    """An extern call before fusion, when its tensors are still lazy."""

    node: Node
    args: dict[str, Any]
    results: list[Lazy | None]
    why: ExternOp
    serial: int
    order: tuple[int, ...] = ()
    """The order in which the result's buffer has its axes, if that is not their own."""


def parse_size(size: Size, symbols: dict[str, Index]) -> Index:
    def visit(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(number)):
                return of(number)
            case ast.Name(name):
                return symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -visit(operand)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int(power))):
                return product([visit(left)] * power)
            case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
                return visit(left) + visit(right) * (1 if isinstance(op, ast.Add) else -1)
            case ast.BinOp(left, ast.Mult(), right):
                return visit(left) * visit(right)
        raise ValueError(f"{size} is not a polynomial")

    return of(size) if isinstance(size, int) else visit(ast.parse(size, mode="eval").body)


class Lowered:
    """A graph as lazy tensors, by the names that it gives them, and as extern calls."""

    def __init__(self, graph: Graph, splitting: Splitting) -> None:
        self.graph, self.reducer = graph, Reducer(splitting, not any(map(_reduces_columns_otherwise, graph.nodes)))
        self.symbols = {
            s.name: of(Sym(s.name, s.example, s.most if s.hinted or s.pinned or s.formula else None, s.pinned))
            for s in graph.symbols
        }
        self.names = Names([*self.symbols, *(graph.parameters or ())])
        self.tensors: dict[str, Lazy] = {}
        self._named: set[Lazy] = set()
        self._sizes: dict[Size, Index] = {}
        self.checks: list[Lazy] = []
        self.used = uses_of(graph)
        self.observed = observed(graph)
        self.extern_calls: list[LazyExternCall] = []
        values = (*(given.value for given in graph.inputs), *(r for node in graph.nodes for r in node.results if r))
        self._elsewhere = {value.name for value in values if value.device}
        self._lower()

    def _lower(self) -> None:
        for given in self.graph.inputs:
            strides = None if given.strides is None else self.sizes(given.strides)
            stem = given.value.name.partition(":")[0]
            as_named = given.access in (self.graph.parameters or ()) and Names.is_free(given.access)
            self._in_memory(given.value, given.access if as_named else self.names.new(stem), strides)
        for node in self.graph.nodes:
            args = {name: map_leaves(arg, self._decode) for name, arg in node.args.items()}
            name = op_of(node)
            try:
                self._inline(node, name, args)
            except UnsupportedError as error:
                self._leave_to_pytorch(node, name, args, str(error))

    def _leave_to_pytorch(self, node: Node, name: str, args: dict[str, Any], reason: str) -> None:
        serial, order = Lazy((), "bool").serial, result_order(self.graph, node, args["query"]) if name == SDPA else ()
        results: list[Lazy | None]
        if order and (value := node.results[0]):
            turned = value.model_copy(update={"shape": tuple(value.shape[axis] for axis in order)})
            results = [stored := self._in_memory(turned, self.names.new("attention"))]
            self.tensors[value.name] = view(stored, self.sizes(value.shape), lambda at: [at[axis] for axis in order])
        else:
            stem = "attention" if name == SDPA else name
            results = [self._in_memory(r, self.names.new(stem)) if r else None for r in node.results]
        library = name in LIBRARY or name == SDPA
        reason, work = ("", _multiply_adds(args, results[0])) if library else (reason, 0)
        file = node.file if node.file and not node.file.startswith(("/", "<")) else None
        why = ExternOp(op=node.op, file=file, line=node.line, library=library, reason=reason, operations=work)
        self.extern_calls.append(LazyExternCall(node, args, results, why, serial, order))

    def _inline(self, node: Node, name: str, args: dict[str, Any]) -> None:
        require(node.op.startswith(("aten.", "fusewright.")) and name in LOWERINGS, "no lowering")
        require(self._elsewhere.isdisjoint([*tensors_of(node), *(r.name for r in node.results if r)]), "another device")
        wanted = {k: r for k, r in enumerate(node.results) if r and r.name in self.used}
        operands = [leaf for leaf in leaves(args.values()) if isinstance(leaf, Lazy)]
        tensors = [(t.dtype, t.shape) for t in operands] + [(r.dtype, self.sizes(r.shape)) for r in wanted.values()]
        for dtype, shape in tensors:
            require(dtype in KINDS, f"no operator is lowered for {dtype}")
            require(all(n.example for n in shape), "an empty tensor")
        first = next((result for result in node.results if result), None)  # A gradient may be left out.
        require(first, "no result")
        assert first
        is_observed = first.name in self.observed
        call = Call(
            args, self.sizes(first.shape), first.dtype, self.reducer, self.graph.device, is_observed, self.checks
        )
        made = LOWERINGS[name](call)
        results = [made] if isinstance(made, Lazy) else made
        require(all(k < len(results) for k in wanted), "its extra results")
        is_dynamic = any(isinstance(leaf, Index) for leaf in leaves(args.values()))
        is_constant = not is_dynamic and all(operand.is_constant for operand in operands)
        for k, value in wanted.items():
            result = reshape(results[k], self.sizes(value.shape))
            if result.dtype != value.dtype:
                assert KINDS[value.dtype] == result.kind  # Lowerings work in float32, so only the label changes.
                result = copy_of(result, value.dtype)
            if self._must_round(value) and name not in MOVES and not result.is_view and result.scan_dim is None:
                result = pointwise(partial(rounded, dtype=value.dtype), result, dtype=value.dtype)
            if not result.buffer and result not in self._named:
                self._named.add(result)
                result.name, result.is_constant = name, is_constant
            self.tensors[value.name] = result

    def _must_round(self, value: Value) -> bool:
        """Narrow integers wrap round and float16 overflows, which any reader can tell. A bfloat16 has the range of
        a float32 and is slow to round, so it keeps its extra bits unless a reader would show them."""
        if value.dtype == "bfloat16":
            return value.name in self.observed
        return value.dtype in ("float16", *NARROW_INTEGERS)

    def _in_memory(self, value: Value, name: str, strides: Shape | None = None) -> Lazy:
        shape = self.sizes(value.shape)
        buffer = Buffer(name, value.dtype, shape, contiguous(shape) if strides is None else strides)
        self.tensors[value.name] = Lazy(shape, value.dtype, buffer=buffer, name=name)
        return self.tensors[value.name]

    def sizes(self, sizes: tuple[Size, ...]) -> Shape:
        for size in sizes:
            if size not in self._sizes:
                self._sizes[size] = parse_size(size, self.symbols)
        return tuple(self._sizes[size] for size in sizes)

    def _decode(self, leaf: Any) -> Any:
        match leaf:
            case {"tensor": name}:
                return self.tensors[name]
            case {"size": size}:
                return self.sizes((size,))[0]
            case {"float": text}:
                return float(text)
        return leaf


def _reduces_columns_otherwise(node: Node) -> bool:
    """A sum shares a loop with such a reduction only if both are split alike."""
    return op_of(node) in reductions.OPS and op_of(node) != "sum" and 0 in leaves([node.args.get("dim")])


def _multiply_adds(args: dict[str, Any], result: Lazy | None) -> int:
    if "output_mask" in args and KINDS.get(args["weight"].dtype) == "f32":
        each = args["input" if args["transposed"] else "grad_output"].example_size * sum(args["output_mask"][:2])
        return int(each * product(args["weight"].shape[1:]).example)
    if not result or KINDS.get(result.dtype) != "f32":
        return 0
    if "query" in args:
        keys, depth = (n.example for n in args["key"].shape[-2:])
        return int(product(args["query"].shape[:-1]).example * keys * depth + result.example_size * keys)
    if "weight" not in args:
        return result.example_size * int((args.get("mat2") or args["batch2"]).shape[-2].example)
    places = args["input"] if args["transposed"] else result
    return int(places.example_size * product(args["weight"].shape[1:]).example)
