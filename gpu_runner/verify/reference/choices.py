"""Sees the discrete choices that a forward pass makes, and can make them otherwise.

A choice is an operator whose result jumps: a ranking such as `topk`, a comparison, or a rounding to whole numbers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_runner.problem.fp8 import computable, is_fp8
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.precision import casts_to_fp8
from gpu_runner.verify.tolerance import Expected, Ranking

_FIRST_WINS = ("argmax", "argmin", "max", "min")
"""PyTorch promises the first of equal scores for these."""
_ORDERS = ("sort", "topk")
_POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_RANKERS = (*_FIRST_WINS, *_ORDERS, "kthvalue", "median")
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "sign", "sgn", "floor_divide", "bucketize")
KINKS = ("point", "shared", "winner")
"""The kinds of choice that change only gradients. kinks.py records them."""


class Layout(NamedTuple):
    """How a ranking's indices refer to its scores."""

    shape: list[int]
    dim: int
    first_wins: bool
    distinct: bool
    any_order: bool
    """Whether the winners may come in any order, as from `topk(sorted=False)`."""

    def last(self, indices: Tensor) -> Tensor:
        return indices.reshape(self.shape).movedim(self.dim, -1)


class Choice(NamedTuple):
    kind: Literal["ranking", "pool", "comparison", "rounding", "point", "shared", "winner"]
    operands: list[Tensor]
    """What the choice is made from. A ranking has one operand, its scores, with the ranked axis last."""
    own: Tensor
    """What the operator gave, before any change."""
    again: Callable[[Tensor], Tensor]
    """Applies the same ranking or rounding to another operand."""
    layout: Layout | None = None

    def is_like(self, other: "Choice") -> bool:
        shapes = [[t.shape for t in (choice.own, *choice.operands)] for choice in (self, other)]
        return self.kind == other.kind and shapes[0] == shapes[1]


Decide = Callable[[int, Choice], Tensor | None]
"""Given a choice and its number in the pass, returns the result to go on with, or None for the operator's own."""


def following(leader: Sequence[Choice]) -> Decide:
    """Chooses as another pass did, so that the two differ by rounding alone."""
    return lambda k, choice: leader[k].own if k < len(leader) and choice.is_like(leader[k]) else None


class Choices(TorchDispatchMode):
    def __init__(self, decide: Decide | None = None, in_full: bool = False, rounds_to_fp8: bool = False) -> None:
        """Unless `in_full`, only the shapes of what is compared or rounded are kept, since that can be large.
        A cast to FP8 counts as a rounding only with `rounds_to_fp8`."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.made: list[Choice] = []
        self.fp8_sources: set[torch.dtype] = set()
        """The dtypes that were cast to FP8."""
        self.reads_its_fp8 = False
        """Whether the pass went on to compute with FP8 values, and did not just return or store them."""
        self._decide, self._in_full, self._rounds_to_fp8 = decide, in_full, rounds_to_fp8
        self._indices: list[tuple[Tensor, int]] = []

    @property
    def matter(self) -> bool:
        """Whether the float64 runs have to follow these choices."""
        return self.reads_its_fp8 or any(choice.kind != "pool" for choice in self.made)

    def behind(self, output: Tensor) -> int | None:
        """Returns the number of the choice whose indices `output` is, reshaped or not, or a cast of them."""
        for indices, number in self._indices:
            is_whole = (indices.data_ptr(), indices.numel()) == (output.data_ptr(), output.numel())
            if is_whole and (output is indices or (output.is_contiguous() and indices.is_contiguous())):
                return number
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        if not args or not isinstance(args[0], Tensor) or not args[0].numel():
            return func(*args, **kwargs)
        if name in (*_RANKERS, *_POOLS) and args[0].dim():
            return self._rank(name, func, args, kwargs)
        if name in _COMPARISONS and any(isinstance(a, Tensor) and a.is_floating_point() for a in args):
            return self._jump("comparison", func, args, kwargs)
        if args[0].is_floating_point() and (
            _rounds(name, kwargs) or (self._rounds_to_fp8 and casts_to_fp8(func, kwargs))
        ):
            return self._jump("rounding", func, args, kwargs)
        result = func(*args, **kwargs)
        self._note_fp8(tensors_in(args), tensors_in(result))
        if name in ("_to_copy", "clone") and (number := self.behind(args[0])) is not None:
            self._indices.append((result, number))
        return result

    def _note_fp8(self, operands: list[Tensor], results: list[Tensor]) -> None:
        if any(is_fp8(result.dtype) for result in results):
            self.fp8_sources |= {t.dtype for t in operands if t.is_floating_point() and not is_fp8(t.dtype)}
        elif self.fp8_sources and results and any(is_fp8(t.dtype) for t in operands):
            self.reads_its_fp8 = True

    def _jump(self, kind: Literal["comparison", "rounding"], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        scalar = functools.partial(torch.scalar_tensor, dtype=torch.float64, device=args[0].device)
        given = [v if isinstance(v, Tensor) else scalar(v) for v in args[: 2 if kind == "comparison" else 1]]
        operands = [t.clone() if self._in_full else torch.empty_like(t, device="meta") for t in given]
        result, rest = func(*args, **kwargs), args[1:] if kind == "rounding" else ()
        self._settle(
            Choice(kind, operands, computable(result).clone(), lambda first: computable(func(first, *rest, **kwargs))),
            result,
        )
        return result

    def _rank(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, scores = func(*args, **kwargs), args[0]
        if not isinstance(result, tuple) and "arg" not in name:
            return result
        given = {a.name: args[k] if k < len(args) else a.default_value for k, a in enumerate(func._schema.arguments)}
        given |= kwargs
        indices, whole, dim = _indices_of(result), scores.shape, given.get("dim")
        if name in _POOLS or dim is None:
            scores, dim = scores.flatten(-_POOLS.get(name, 0)), -1
        shape = list(scores.shape)
        shape[dim] = indices.numel() * shape[dim] // scores.numel()
        first_wins = name in (*_FIRST_WINS, *_POOLS) or bool(given.get("stable"))
        any_order = given.get("sorted") is False

        def again(other: Tensor) -> Tensor:
            options = {key: value for key, value in kwargs.items() if not isinstance(value, Tensor)}
            rest = args[1:4] if any_order else args[1:]  # Sorted is the other order that a kernel is likely to give.
            return _indices_of(func.overloadpacket(other.movedim(-1, dim).reshape(whole), *rest, **options))

        layout = Layout(shape, dim, first_wins, name in _ORDERS, any_order)
        kind: Literal["pool", "ranking"] = "pool" if name in _POOLS else "ranking"
        self._indices.append((indices, len(self.made)))
        self._settle(Choice(kind, [scores.movedim(dim, -1).clone()], indices.clone(), again, layout), indices)
        if any_order:  # Its values are in no particular order, and must stay beside their indices.
            result[0].copy_(scores.gather(dim, indices))
        return result

    def _settle(self, choice: Choice, result: Tensor) -> None:
        if self._decide and choice.kind != "pool" and (decided := self._decide(len(self.made), choice)) is not None:
            result.copy_(decided)
        self.made.append(choice)


def _indices_of(result: Any) -> Tensor:
    indices: Tensor = result[1] if isinstance(result, tuple) else result
    return indices


def _rounds(name: str, kwargs: dict[str, Any]) -> bool:
    if name == "_to_copy":
        return kwargs.get("dtype") in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
    return name in _ROUNDINGS or (name == "div" and bool(kwargs.get("rounding_mode")))


def ranking_of(runs: Sequence[Choice], expect: Callable[..., Expected]) -> Ranking:
    """Describes a ranking, given the same choice in eager, in float64, and in the other runs that `expect` takes."""
    scores, layout = [run.operands[0] for run in runs], runs[1].layout
    assert layout
    return Ranking(
        scores=expect("scores", *scores),
        exact_rows=exact_rows(scores[0], scores[1]),
        shape=layout.shape,
        dim=layout.dim,
        first_wins=layout.first_wins,
        distinct=layout.distinct,
        any_order=layout.any_order,
    )


def exact_rows(eager: Tensor, exact: Tensor) -> Tensor:
    return ((eager == exact) | exact.isnan()).all(-1, keepdim=True)
