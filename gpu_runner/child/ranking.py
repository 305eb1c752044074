"""Finds the scores behind an output of indices, so that a near tie can go either way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_runner.tolerance import Expected, Ranking

_FIRST_WINS = ("argmax", "argmin", "max", "min")
"""PyTorch promises the first of equal scores for these."""
_ORDERS = ("sort", "topk")
_POOLS = {"max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_RANKERS = (*_FIRST_WINS, *_ORDERS, *_POOLS, "kthvalue", "median")


class Choice(NamedTuple):
    indices: Tensor
    scores: Tensor
    shape: list[int]
    dim: int
    first_wins: bool
    distinct: bool


class Choices(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: list[Choice] = []

    def behind(self, output: Tensor) -> Choice | None:
        """Only if `output` is such indices, reshaped or not, or a cast of them."""
        for choice in self._seen:
            indices = choice.indices
            is_whole = (indices.data_ptr(), indices.numel()) == (output.data_ptr(), output.numel())
            if is_whole and (output is indices or (output.is_contiguous() and indices.is_contiguous())):
                return choice
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("_to_copy", "clone") and (source := self.behind(args[0])):
            self._seen.append(source._replace(indices=result))
        elif name in _RANKERS and (isinstance(result, tuple) or "arg" in name) and args[0].dim() and args[0].numel():
            given = {
                a.name: args[k] if k < len(args) else a.default_value for k, a in enumerate(func._schema.arguments)
            }
            indices = result[1] if isinstance(result, tuple) else result
            self._seen.append(_choice(name, args[0].clone(), indices, given | (kwargs or {})))
        return result


def _choice(name: str, scores: Tensor, indices: Tensor, given: dict[str, Any]) -> Choice:
    dim = given.get("dim")
    if name in _POOLS or dim is None:
        scores, dim = scores.flatten(-_POOLS.get(name, 0)), -1
    shape = list(scores.shape)
    shape[dim] = indices.numel() * shape[dim] // scores.numel()
    first_wins = name in (*_FIRST_WINS, *_POOLS) or bool(given.get("stable"))
    return Choice(indices, scores.movedim(dim, -1), shape, dim, first_wins, name in _ORDERS)


def ranking_of(runs: Sequence[Choice], expect: Callable[..., Expected]) -> Ranking:
    """`runs` are the same choice in eager, in float64, and in the other runs that `expect` takes."""
    eager, exact = runs[:2]
    return Ranking(
        scores=expect("scores", *(run.scores for run in runs)),
        exact_rows=((eager.scores == exact.scores) | exact.scores.isnan()).all(-1, keepdim=True),
        shape=exact.shape,
        dim=exact.dim,
        first_wins=exact.first_wins,
        distinct=exact.distinct,
    )
