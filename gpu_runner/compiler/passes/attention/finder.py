"""Follows a graph's edges from one part of attention to the next, and chooses what its template reads from memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

from agent_runtime.contracts.graph import Graph, Node
from agent_runtime.contracts.schedule import Splitting
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.lazy import Lazy, contiguous
from gpu_runner.compiler.ir.templates import FACTORS, View
from gpu_runner.compiler.lowering.lower import Lowered
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of, tensors_of
from gpu_runner.compiler.lowering.ops import elementwise, indexing
from gpu_runner.compiler.passes.attention.expressions import is_plain_load
from gpu_runner.compiler.passes.attention.patterns import MismatchError, Pattern, Softmax

INLINED = frozenset([*elementwise.OPS, *indexing.OPS, "keep_mask"])
P = TypeVar("P", bound=Pattern)


class Finder:
    def __init__(self, graph: Graph, for_gpu: bool) -> None:
        self.graph, self.for_gpu = graph, for_gpu
        self.producers = {result.name: node for node in graph.nodes for result in node.results if result}
        names = (*(given.value.name for given in graph.inputs), *self.producers)
        self._order = {name: k for k, name in enumerate(names)}

    @cached_property
    def tensors(self) -> dict[str, Lazy]:
        return Lowered(self.graph, Splitting()).tensors

    def matmuls_behind(self, name: str) -> list[Node]:
        """Lists the matmuls that a tensor is a pointwise function of."""
        nodes = (self.producers.get(earlier) for earlier in self._behind([name]))
        return [node for node in nodes if node and op_of(node) in FACTORS]

    def with_operands(
        self, found: P, roots: Iterable[str], stored: Iterable[str], plain: Mapping[str, Sequence[str]]
    ) -> P:
        """Chooses what is read from memory, among the tensors that `roots` are computed from.

        That is all that cannot be inlined, those of `stored` that combine tensors, and the least that makes a plain
        load of each of the template's fields in `plain`, which has the tensors that the field may come from. So
        repeating heads, widening and scaling need no copy.
        """
        operands = self.not_inlined(roots)
        operands += dict.fromkeys(chain[0] for chain in map(self._chain, stored) if self._combines(chain))

        @cache
        def tried(*names: str) -> Attention:
            return replace(found, operands=names).template(self.placeholders(names))

        for role, ends in plain.items():
            cuts = [[], *([name] for end in ends for name in self._chain(end) if name not in operands)]
            cut = next((cut for cut in cuts if is_plain_load(getattr(tried(*operands, *cut), role))), None)
            if cut is None:
                raise MismatchError
            operands += cut
        return replace(found, operands=tuple(view.buffer.name for view in tried(*operands).operands))

    def not_inlined(self, roots: Iterable[str]) -> list[str]:
        """Lists the tensors behind these that must be read from memory, whatever else is."""
        return [name for name in self._behind(list(roots)) if not self._is_inlined(name)]

    def placeholders(self, names: Sequence[str]) -> list[View]:
        """Returns views that stand for these tensors until fusion has placed them."""
        tensors = zip(names, (self.tensors[name] for name in names), strict=True)
        return [View.of(Buffer(name, t.dtype, t.shape, contiguous(t.shape))) for name, t in tensors]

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
        if not node or op_of(node) not in INLINED:
            return False
        # A view that changes nothing is the very tensor that it views, buffer and all.
        own = self.tensors[name]
        return not own.buffer or any(self.tensors[given] is own for given in tensors_of(node))

    def _behind(self, names: list[str]) -> list[str]:
        """Lists the tensors that these are computed from, back to those that cannot be inlined, the earliest first."""
        seen = set[str]()
        while names:
            seen.add(name := names.pop())
            names += set(tensors_of(self.producers[name])) - seen if self._is_inlined(name) else ()
        return sorted(seen, key=self._order.__getitem__)

    def softmax(self, name: str) -> Softmax | None:
        """Recognises a softmax: the operator, the decomposition of `_safe_softmax`, or exp over its sum."""
        given = {"tensor": name}
        if args := self._made_by(given, "_softmax"):
            logits = self._unshifted(args["self"], args["dim"]) or args["self"]
            return Softmax(name, logits["tensor"], args["dim"])
        if (args := self._made_by(given, "where")) and (inner := self._made_by(args["other"], "_softmax")):
            some = self._made_by(self._made_by(args["condition"], "logical_not").get("self"), "any")
            hidden = self._made_by(self._made_by(some.get("self"), "logical_not").get("self"), "eq")
            is_zero = self._made_by(args["self"], "full_like").get("fill_value") == 0
            if is_zero and hidden == {"self": inner["self"], "other": {"float": "-inf"}}:
                is_safe = self._reduced_dim(some) == self._reduced_dim(inner | {"keepdim": True})
                return Softmax(name, inner["self"]["tensor"], inner["dim"], True) if is_safe else None
        if (args := self._made_by(given, "div")) and not args.get("rounding_mode"):
            total, power = self._made_by(args["other"], "sum"), self._made_by(args["self"], "exp")
            if power and total.get("self") == args["self"] and (dim := self._reduced_dim(total)) is not None:
                shifted = self._unshifted(power["self"], dim)
                return Softmax(name, shifted["tensor"], dim) if shifted else None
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
