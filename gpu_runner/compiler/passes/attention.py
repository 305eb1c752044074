"""Finds attention that is written out with two matmuls and a softmax, and makes it one node of the graph.

The node becomes an extern call, so fusion puts whatever it reads in memory. `passes/templates/` then replaces that
call with the flash-attention template, which it also builds for `scaled_dot_product_attention`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from agent_runtime.contracts.graph import Graph, Node
from agent_runtime.contracts.schedule import Splitting
from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import HALVES, Buffer, Expr, all_hold, apply, position, rounded, walk, where
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Sym, Var, of, product
from gpu_runner.compiler.ir.lazy import Lazy, MustRealizeError, Point, Reader, Shape, contiguous, unflatten
from gpu_runner.compiler.ir.masks import dependents, rebuilt, unrounded
from gpu_runner.compiler.ir.templates import FACTORS, View, matmul_axes, result_of
from gpu_runner.compiler.lowering.lower import Lowered
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of, tensors_of, uses_of
from gpu_runner.compiler.lowering.ops import elementwise, indexing
from gpu_runner.compiler.passes.rewriting import live_nodes

WIDEST_HEAD = 256
"""A block of wider heads does not fit in a GPU's registers, and on a CPU two matmuls do as well."""
MOST_KEYS = 2**29
FLOATS = ("float32", *HALVES)
_INLINED = frozenset([*elementwise.OPS, *indexing.OPS])
_JUMPS = ("floor", "ceil", "trunc", "rint", "fmod")
Source = Callable[[Point], Expr]


class _MismatchError(Exception):
    """The nodes do not compute attention, or not in a way that the template can."""


class _Softmax(NamedTuple):
    result: str
    logits: str
    dim: int
    is_safe: bool = False


class _Reader(Reader):
    """Inlines every tensor but those that have a source."""

    def __init__(self, sources: Mapping[Lazy, Source]) -> None:
        super().__init__(lambda _: None)
        self.sources = sources

    def __call__(self, tensor: Lazy, point: Sequence[Index]) -> Expr:
        if tensor not in self.sources:
            return super().__call__(tensor, point)
        return self.sources[tensor](tuple(ZERO if n == ONE else i for i, n in zip(point, tensor.shape, strict=True)))


@dataclass(frozen=True, eq=False)
class WrittenOut:
    """The nodes of one attention. The node that replaces them has it as an argument."""

    tensors: Mapping[str, Lazy]
    first: Node
    softmax: _Softmax
    second: Node
    for_gpu: bool
    operands: tuple[str, ...] = ()
    """The tensors that it reads from memory."""

    def template(self, views: Sequence[View]) -> FlashAttention:
        sources: dict[Lazy, Source] = {self.tensors[n]: v.element for n, v in zip(self.operands, views, strict=True)}
        (weights, values), (left, right) = self.factors(self.second), self.factors(self.first)
        matrix, row, column = (ZERO if v.extent == ONE else of(v) for v in matmul_axes(self._result(self.second).shape))
        place, channel = Var("key_at", values.shape[-2]), Var("depth_at", left.shape[-1])
        if not _fits(place, channel, self._result(self.second).shape, self.for_gpu):
            raise _MismatchError

        def read(tensor: Lazy, *point: Index, more: Mapping[Lazy, Source] = {}) -> Expr:
            return _Reader({**sources, **more})(tensor, point[len(point) - len(tensor.shape) :])

        # Whatever lies between the matmuls, the softmax must be along the keys, and each logit must have one score.
        softmax, logits = self.tensors[self.softmax.result], self.tensors[self.softmax.logits]
        weight = unrounded(read(weights, matrix, row, of(place), more={softmax: lambda at: result_of("weight", *at)}))
        at, dim = weight.indices, self.softmax.dim % len(softmax.shape)
        if weight.op != "result" or _along(at, place) != dim or softmax.shape[dim] != place.extent:
            raise _MismatchError
        logit = read(logits, *at, more={self._result(self.first): lambda at: self._score(at, read)})
        scores = [node for node in walk([logit]) if node.op == "result"]
        if len(scores) != 1 or (along := _along(at := (ZERO, *scores[0].indices)[-3:], place)) not in (1, 2):
            raise _MismatchError
        query, key = read(left, at[0], at[1], of(channel)), read(right, at[0], of(channel), at[2])
        query, key = (query, key) if along == 2 else (key, query)
        if row.vars & key.vars:
            raise _MismatchError
        value = _narrowed(read(values, matrix, of(place), column), values.dtype)
        (query, a), (key, b) = _unscaled(query, left.dtype), _unscaled(key, left.dtype)
        score = result_of("score", row, of(place))
        logit, factor = _simplified(rebuilt(logit, lambda e, _: score * (a * b) if e is scores[0] else None), score)
        # The product of two half-precision numbers is exact in float32, so widening them first changes nothing.
        dtypes = next((half for half in HALVES if half in query.fits & key.fits), left.dtype), values.dtype
        return FlashAttention(
            query, key, value, logit, score, factor, place, channel, values.shape[-1], dtypes, self.softmax.is_safe
        )

    def factors(self, node: Node) -> list[Lazy]:
        return [self.tensors[node.args[name]["tensor"]] for name in FACTORS[op_of(node)]]

    def _result(self, node: Node) -> Lazy:
        assert node.results[0]
        return self.tensors[node.results[0].name]

    def _score(self, at: Point, read: Callable[..., Expr]) -> Expr:
        args, score = self.first.args, result_of("score", *at)
        score *= float(args.get("alpha", 1))
        if args.get("beta"):
            score += read(self.tensors[args["self"]["tensor"]], *at) * float(args["beta"])
        return rounded(score, self._result(self.first).dtype)


def with_attention_nodes(graph: Graph, for_gpu: bool) -> Graph:
    """Replaces each written-out attention whose scores and weights nothing else reads."""
    graph = graph.model_copy(update={"variants": tuple(with_attention_nodes(v, for_gpu) for v in graph.variants)})
    live = graph.model_copy(update={"nodes": live_nodes(graph, graph.nodes)})
    finder, uses, fused = _Finder(live, for_gpu), uses_of(live), dict[int, Node]()
    for node in live.nodes:
        for found in finder.matches(node):
            change = _change_in_uses(found, finder.producers, uses)
            if id(found.first) not in fused and _is_unused(found.first, uses, change):
                args = {"operands": [{"tensor": name} for name in found.operands], "written_out": found}
                fused[id(node)] = node.model_copy(update={"op": "fusewright.attention.default", "args": args})
                uses.update(change)
                break
    if not fused:
        return graph
    return graph.model_copy(update={"nodes": live_nodes(graph, [fused.get(id(node), node) for node in live.nodes])})


def _change_in_uses(found: WrittenOut, producers: Mapping[str, Node], uses: Counter[str]) -> Counter[str]:
    """Counts the reads that come and go if one node replaces the second matmul and all that only it needs."""
    change, unused = Counter(found.operands), [found.second]
    while unused:
        for name in tensors_of(unused.pop()):
            change[name] -= 1
            if name in producers and _is_unused(producers[name], uses, change):
                unused.append(producers[name])
    return change


def _is_unused(node: Node, uses: Counter[str], change: Counter[str]) -> bool:
    return all(uses[result.name] + change[result.name] == 0 for result in node.results if result)


class _Finder:
    def __init__(self, graph: Graph, for_gpu: bool) -> None:
        self.graph, self.for_gpu = graph, for_gpu
        self.producers = {result.name: node for node in graph.nodes for result in node.results if result}
        names = (*(given.value.name for given in graph.inputs), *self.producers)
        self._order = {name: k for k, name in enumerate(names)}
        self._tensors: dict[str, Lazy] = {}

    @property
    def tensors(self) -> dict[str, Lazy]:
        self._tensors = self._tensors or Lowered(self.graph, Splitting()).tensors
        return self._tensors

    def matches(self, second: Node) -> Iterator[WrittenOut]:
        if op_of(second) not in ("mm", "bmm") or not (softmax := self._softmax_behind(second.args["self"]["tensor"])):
            return
        for name in self._behind([softmax.logits]):
            if (first := self.producers.get(name)) and op_of(first) in FACTORS:
                try:
                    yield self._with_operands(WrittenOut(self.tensors, first, softmax, second, self.for_gpu), name)
                except (_MismatchError, MustRealizeError):
                    continue

    def _with_operands(self, found: WrittenOut, scores: str) -> WrittenOut:
        """Chooses what is read from memory: all that cannot be inlined, and the least that makes the keys and the
        values plain loads. So repeating heads, widening and scaling need no copy."""
        if any(tensor.dtype not in FLOATS for node in (found.first, found.second) for tensor in found.factors(node)):
            raise _MismatchError
        factors = [found.first.args[name]["tensor"] for name in FACTORS[op_of(found.first)]]
        values = found.second.args["mat2"]["tensor"]
        behind = self._behind([found.softmax.logits, values, *tensors_of(found.first)])
        operands = [name for name in behind if name != scores and not self._is_inlined(name)]

        # A computed key or value must be stored anyway. A CPU stores a computed query too, in the same kernel.
        stored = [values, factors[1]] if self.for_gpu else [values, *factors]
        operands += dict.fromkeys(chain[0] for chain in map(self._chain, stored) if self._combines(chain))

        @cache
        def tried(*names: str) -> FlashAttention:
            tensors = (self.tensors[name] for name in names)
            buffers = (Buffer(n, t.dtype, t.shape, contiguous(t.shape)) for n, t in zip(names, tensors, strict=True))
            return replace(found, operands=names).template(list(map(View.of, buffers)))

        for role, ends in (("key", factors[::-1]), ("value", [values])):
            cuts = [[], *([name] for end in ends for name in self._chain(end) if name not in operands)]
            cut = next((cut for cut in cuts if _is_plain_load(getattr(tried(*operands, *cut), role))), None)
            if cut is None:
                raise _MismatchError
            operands += cut
        return replace(found, operands=tuple(view.buffer.name for view in tried(*operands).operands))

    def _chain(self, name: str) -> list[str]:
        """Lists the inlined tensors that lead to this one, each computed from just the one before it."""
        chain: list[str] = []
        while self._is_inlined(name):
            chain.insert(0, name)
            if self._combines(chain):
                break
            (name,) = tensors_of(self.producers[name])
        return chain

    def _combines(self, chain: list[str]) -> bool:
        return bool(chain) and len(tensors_of(self.producers[chain[0]])) != 1

    def _is_inlined(self, name: str) -> bool:
        node = self.producers.get(name)
        return bool(node and op_of(node) in _INLINED) and not self.tensors[name].buffer

    def _behind(self, names: list[str]) -> list[str]:
        """Lists the tensors that these are computed from, back to those that cannot be inlined, the earliest first."""
        seen = set[str]()
        while names:
            seen.add(name := names.pop())
            names += set(tensors_of(self.producers[name])) - seen if self._is_inlined(name) else ()
        return sorted(seen, key=self._order.__getitem__)

    def _softmax_behind(self, name: str) -> _Softmax | None:
        while node := self.producers.get(name):
            if found := self._softmax(name):
                return found
            if op_of(node) not in _INLINED or len(given := tensors_of(node)) != 1:
                break
            name = given[0]
        return None

    def _softmax(self, name: str) -> _Softmax | None:
        """Recognises a softmax: the operator, the decomposition of `_safe_softmax`, or exp over its sum."""
        given = {"tensor": name}
        if args := self._made_by(given, "_softmax"):
            logits = self._unshifted(args["self"], args["dim"]) or args["self"]
            return _Softmax(name, logits["tensor"], args["dim"])
        if (args := self._made_by(given, "where")) and (inner := self._made_by(args["other"], "_softmax")):
            some = self._made_by(self._made_by(args["condition"], "logical_not").get("self"), "any")
            hidden = self._made_by(self._made_by(some.get("self"), "logical_not").get("self"), "eq")
            is_zero = self._made_by(args["self"], "full_like").get("fill_value") == 0
            if is_zero and hidden == {"self": inner["self"], "other": {"float": "-inf"}}:
                is_safe = self._reduced_dim(some) == self._reduced_dim(inner | {"keepdim": True})
                return _Softmax(name, inner["self"]["tensor"], inner["dim"], True) if is_safe else None
        if (args := self._made_by(given, "div")) and not args.get("rounding_mode"):
            total, power = self._made_by(args["other"], "sum"), self._made_by(args["self"], "exp")
            if power and total.get("self") == args["self"] and (dim := self._reduced_dim(total)) is not None:
                shifted = self._unshifted(power["self"], dim)
                return _Softmax(name, shifted["tensor"], dim) if shifted else None
        return None

    def _unshifted(self, given: Any, dim: int) -> Any:
        """Returns `x` for `x - x.amax(dim, keepdim=True)`, which has the same softmax."""
        args = self._made_by(given, "sub")
        shift = args.get("other")
        while detached := self._made_by(shift, "alias") or self._made_by(shift, "detach"):
            shift = detached["self"]
        top = self._made_by(shift, "amax") or self._made_by(shift, "max")
        if not top or top["self"] != args["self"] or args["alpha"] != 1:
            return None
        return args["self"] if self._reduced_dim(top) == dim % len(self.tensors[given["tensor"]].shape) else None

    def _reduced_dim(self, args: dict[str, Any]) -> int | None:
        """Returns the one dimension that a reduction is over, if it keeps it."""
        dims = args["dim"] if isinstance(args.get("dim"), list) else [args.get("dim")]
        if not args.get("keepdim") or len(dims) != 1 or dims[0] is None:
            return None
        return int(dims[0]) % max(len(self.tensors[args["self"]["tensor"]].shape), 1)

    def _made_by(self, given: Any, op: str) -> dict[str, Any]:
        """Returns the arguments of the node whose first result this is, if that node is an `op`."""
        node = self.producers.get(given["tensor"]) if is_tensor(given) else None
        is_it = node and op_of(node) == op and node.results[0] and node.results[0].name == given["tensor"]
        return node.args if node and is_it else {}


def library_attention(args: Mapping[str, Any], shape: Shape, for_gpu: bool) -> FlashAttention | None:
    """Builds the template for `scaled_dot_product_attention`, whose result has this shape."""
    query, key, value, mask = (args[name] for name in ("query", "key", "value", "attn_mask"))
    place, channel, dtype = Var("key_at", key.shape[-2]), Var("depth_at", key.shape[-1]), query.buffer.dtype
    fits = _fits(place, channel, shape, for_gpu) if for_gpu else product((*shape, *key.shape)).example
    if args["dropout_p"] or dtype not in FLOATS or not fits or value.shape[-2] != place.extent:
        return None
    axes = matmul_axes(shape)
    matrix, row, column = (ZERO if v.extent == ONE else of(v) for v in axes)
    batch = unflatten(matrix, shape[:-2])

    def grouped(view: View, last: Index) -> Expr:
        if not args["enable_gqa"] or view.shape[-3] == shape[-3]:
            return view.element((*batch, of(place), last))
        return view.element((*batch[:-1], batch[-1] // (shape[-3] // view.shape[-3]), of(place), last))

    logit = score = result_of("score", row, of(place))
    if args["scale"] is None and channel.extent.constant is None:
        logit *= apply("rsqrt", position(channel.extent, "f32"))
    else:
        logit *= channel.extent.example**-0.5 if args["scale"] is None else float(args["scale"])
    if mask:  # PyTorch adds a boolean mask too, so a NaN shows through it.
        given = mask.element((*batch, row, of(place)))
        logit += where(given, 0, -math.inf) if given.kind == "bool" else given
    is_fused = False
    if args["is_causal"]:
        # PyTorch's fused kernels overwrite a later key's score. For the calls that they refuse, it adds -inf.
        views, is_past = (query, key, value), all_hold([row - of(place)])
        is_fused = all(len(v.shape) == 4 and (v.shape[::3], v.strides[3]) == (shape[::3], ONE) for v in views)
        is_fused &= args["enable_gqa"] or all(view.shape[1] == shape[1] for view in views)
        logit = where(is_past, logit, -math.inf) if is_fused else logit + where(is_past, 0, -math.inf)
    logit, factor = _simplified(logit, score)
    loads = query.element((*batch, row, of(channel))), grouped(key, of(channel)), grouped(value, column)
    dtypes = dtype, dtype
    return FlashAttention(
        *loads, logit, score, factor, place, channel, shape[-1], dtypes, is_safe=True, is_causal=is_fused
    )


def _fits(place: Var, channel: Var, shape: Shape, for_gpu: bool) -> bool:
    """Returns whether the template suits a result of this shape. A GPU's blocks need a bound on a head's size."""
    heads = (channel.extent, shape[-1])
    if not product(shape).example:
        return False
    if for_gpu and not all(atom.most for atom in product(heads).atoms() if isinstance(atom, Sym)):
        return False
    return all(1 < n.largest <= WIDEST_HEAD for n in heads) and 1 < place.extent.largest <= MOST_KEYS


def _along(point: Point, place: Var) -> int | None:
    """Returns the coordinate that is the key's place, if no other depends on it."""
    dims = [dim for dim, index in enumerate(point) if place in index.vars]
    return dims[0] if len(dims) == 1 and point[dims[0]] == of(place) else None


def _is_plain_load(value: Expr) -> bool:
    return value.op == "load" and len(value.indices) == 1


def _narrowed(value: Expr, dtype: str) -> Expr:
    """Leaves out the rounding to an operand's dtype, which the kernel does anyway."""
    return value.args[0] if value.op == f"to_{dtype}" else value


def _unscaled(operand: Expr, dtype: str) -> tuple[Expr, float]:
    """Takes a constant factor off a load, to be applied to the scores. Over 1, it could overflow here and not there."""
    value, factor = _scaled(operand := _narrowed(operand, dtype))
    return (value, factor) if _is_plain_load(value) and factor <= 1 else (operand, 1.0)


def _scaled(value: Expr) -> tuple[Expr, float]:
    """Splits off a positive constant factor, through any mask of -inf."""
    match value.op, value.args:
        case "mul" | "div", (x, by) if by.op == "const" and 1e-10 < by.attr < 1e10:
            inner, factor = _scaled(x)
            return inner, factor * by.attr if value.op == "mul" else factor / by.attr
        case "where", (condition, yes, no) if -math.inf in (yes.attr, no.attr):
            inner, factor = _scaled(no if yes.attr == -math.inf else yes)
            return where(condition, *((yes, inner) if yes.attr == -math.inf else (inner, no))), factor
    return value, 1.0


def _simplified(logit: Expr, score: Expr) -> tuple[Expr, float]:
    """Saves work on every score. Unless a comparison would show it, scores keep the bits that bfloat16 would lose."""
    scored = dependents(logit, score)

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node not in scored:
            return None
        if node.op == "to_bfloat16":
            return args[0]
        if node.op == "div" and args[1].op == "const" and 1e-10 < abs(args[1].attr) < 1e10:
            return apply("mul", args[0], 1 / args[1].attr)
        return args[1] * args[0] if node.op == "mul" and args[0].op == "const" else None

    if any(node.kind != "f32" or node.op in _JUMPS for node in scored):
        return logit, 1.0
    return _scaled(rebuilt(logit, change))
