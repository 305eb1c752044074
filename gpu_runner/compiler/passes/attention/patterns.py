"""What attention and its gradients have in common: scores from a matmul, logits from those, and a softmax."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent_runtime.contracts.graph import Node
from gpu_runner.compiler.ir.attention import WIDEST_HEAD, Attention
from gpu_runner.compiler.ir.expr import HALVES, Expr, rounded, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Sym, Var, of, product
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, Shape
from gpu_runner.compiler.ir.templates import FACTORS, View, result_of
from gpu_runner.compiler.lowering.nodes import op_of

MOST_KEYS = 2**29
FLOATS = ("float32", *HALVES)
Source = Callable[[Point], Expr]


class MismatchError(Exception):
    """The nodes do not compute attention, or not in a way that the template can."""


class Softmax(NamedTuple):
    result: str
    logits: str
    dim: int
    is_safe: bool = False


class Dot(NamedTuple):
    """An element of a matmul whose result has a place for each row and each key."""

    element: Expr
    """What stands for it in the expressions that were read."""
    of_row: Expr
    of_key: Expr
    """The terms of the two factors."""


class Inliner(Reader):
    """Inlines every tensor but those that have a source. A point may have more coordinates than a tensor has axes."""

    def __init__(self, sources: Mapping[Lazy, Source]) -> None:
        super().__init__(lambda _: None)
        self.sources = dict(sources)

    def __call__(self, tensor: Lazy, point: Sequence[Index]) -> Expr:
        point = point[len(point) - len(tensor.shape) :]
        if tensor not in self.sources:
            return super().__call__(tensor, point)
        return self.sources[tensor](tuple(ZERO if n == ONE else i for i, n in zip(point, tensor.shape, strict=True)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern(ABC):
    """The nodes that one template computes. The node that replaces them has it as an argument."""

    tensors: Mapping[str, Lazy]
    first: Node
    """The matmul that gives the scores."""
    softmax: Softmax
    for_gpu: bool
    operands: tuple[str, ...] = ()
    """The tensors that it reads from memory."""

    @abstractmethod
    def template(self, views: Sequence[View]) -> Attention:
        """Builds the template, given where each operand lies. Raises `MismatchError`."""

    def factors(self, node: Node) -> list[Lazy]:
        found = [self.tensors[name] for name in factors_of(node)]
        if any(tensor.dtype not in FLOATS for tensor in found):
            raise MismatchError
        return found

    def result(self, node: Node) -> Lazy:
        return self.tensors[name_of(node)]

    def reader(self, views: Sequence[View]) -> Inliner:
        """Returns a reader that loads the operands, and gives a `result` for a score and for a probability."""
        read = Inliner({self.tensors[name]: view.element for name, view in zip(self.operands, views, strict=True)})
        read.sources[self.tensors[self.softmax.result]] = lambda at: result_of("probability", *at)
        read.sources[self.result(self.first)] = lambda at: self._score(at, read)
        return read

    def is_along_keys(self, at: Point, place: Var) -> bool:
        """Returns whether, at this point of the softmax, the axis that it normalises is that of the keys."""
        shape = self.tensors[self.softmax.result].shape
        dim = self.softmax.dim % len(shape)
        return _along(at, place) == dim and shape[dim] == place.extent

    def dot(self, read: Inliner, node: Node, element: Expr, row: Index, place: Var, over: Var) -> Dot:
        """Finds which factor of a matmul belongs to the rows, and which to the keys."""
        (left, right), at = self.factors(node), (ZERO, *element.indices)[-3:]
        if (along := _along(at, place)) not in (1, 2) or left.shape[-1] != over.extent:
            raise MismatchError
        terms = read(left, (at[0], at[1], of(over))), read(right, (at[0], of(over), at[2]))
        found = Dot(element, *(terms if along == 2 else terms[::-1]))
        if row.vars & found.of_key.vars:
            raise MismatchError
        return found

    def _score(self, at: Point, read: Inliner) -> Expr:
        args, score = self.first.args, result_of("score", *at)
        score *= float(args.get("alpha", 1))
        if args.get("beta"):
            score += read(self.tensors[args["self"]["tensor"]], at) * float(args["beta"])
        return rounded(score, self.result(self.first).dtype)


def factors_of(node: Node) -> list[str]:
    return [node.args[name]["tensor"] for name in FACTORS[op_of(node)]]


def name_of(node: Node) -> str:
    assert node.results[0]
    return node.results[0].name


def sole_result(value: Expr, role: str) -> Expr:
    """Returns the one `result` under a value, which must have this role."""
    found = [node for node in walk([value]) if node.op == "result"]
    if [node.attr for node in found] != [role]:
        raise MismatchError
    return found[0]


def operand_dtype(a: Expr, b: Expr, dtype: str) -> str:
    """The product of two half-precision numbers is exact in float32, so widening them first changes nothing."""
    return next((half for half in HALVES if half in a.fits & b.fits), dtype)


def coordinates(*variables: Var) -> Point:
    return tuple(ZERO if v.extent == ONE else of(v) for v in variables)


def fits(place: Var, channel: Var, shape: Shape, for_gpu: bool) -> bool:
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
