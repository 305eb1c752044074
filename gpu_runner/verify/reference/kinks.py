"""Sees the kinks that a training step passes, and can take either side of each.

A kink is a place where an operator is continuous and its derivative jumps: ReLU at 0, or a maximum at a tie. To take a
side, the operand is moved there before the operator runs, by no more than rounding could have moved it. Autograd's own
formulas then give that side's gradient, so none is repeated here.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of
from gpu_runner.verify.reference.choices import Choice, Choices, Decide
from gpu_runner.verify.reference.rounding import add_rounding_errors

_POINTS: dict[str, Callable[[dict[str, Any]], list[Any]]] = {
    **dict.fromkeys(("relu", "leaky_relu", "_prelu_kernel", "rrelu_with_noise", "elu", "abs"), lambda _: [0]),
    **dict.fromkeys(("hardsigmoid", "hardswish"), lambda _: [-3, 3]),
    **dict.fromkeys(("hardshrink", "softshrink"), lambda given: [-given["lambd"], given["lambd"]]),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), lambda given: [given.get("min"), given.get("max")]),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), lambda given: [given["other"]]),
    "hardtanh": lambda given: [given["min_val"], given["max_val"]],
    "threshold": lambda given: [given["threshold"]],
    "linalg_vector_norm": lambda given: [0] if given["ord"] == 1 else [],
}
"""The values of its first operand at which each operator has a kink."""
_SHARING = {"amax": 1, "amin": -1, "max": 1, "min": -1}
"""These share a gradient among all the elements that equal their result. The number's sign makes each a maximum."""
_INDEXING = (
    *("max", "min", "cummax", "cummin"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"),
)
"""These give a gradient to the one element that their indices name."""
_SELECTING = {*_POINTS, *_SHARING, *_INDEXING, "where", "masked_fill", "topk", "sort", "kthvalue", "median"}
_SELECTING |= {"aminmax", "nanmedian", "scatter_reduce", "index_reduce", "gather", "index", "index_select", "embedding"}
"""Their results are not rounded, since a backward pass may compare them with their operands."""

Shake = Callable[[int, Choice], Tensor | None]
"""Given a choice and its number, marks the elements of its operand whose gradients are to be disturbed."""


class Kinks(Choices):
    """Records kinks as choices, beside the others. With an `ulp`, it also puts rounding errors into the other
    operators."""

    def __init__(
        self,
        decide: Decide | None = None,
        in_full: bool = False,
        rounds_to_fp8: bool = False,
        ulp: float = 0,
        shake: Shake | None = None,
    ) -> None:
        super().__init__(decide, in_full, rounds_to_fp8)
        self._ulp, self._shake = ulp, shake
        self._hooks: list[Any] = []
        self._cloned: tuple[Tensor, Tensor] | None = None
        """The latest operator's operand and result, if it was a clone. Autograd saves one before `clamp_` and such."""

    def __exit__(self, *details: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*details)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        node = torch._C._current_autograd_node()
        is_tracked = any(tensor.requires_grad for tensor in tensors_in(args))
        has_kinks = node is None and is_tracked and name in _SELECTING and bool(args[0].numel())
        if has_kinks:
            self._take_sides(name, func, args, kwargs)
        if node is None or isinstance(node, BackwardCFunction):
            result = super().__torch_dispatch__(func, types, args, kwargs)
        else:  # What PyTorch's own backward formulas compare follows from the forward pass.
            result = func(*args, **kwargs)
        if has_kinks and name in _INDEXING and isinstance(result, tuple) and args[0].dim():
            self._winner(func, args, kwargs, *result)
        self._cloned = (args[0], result) if name == "clone" else None
        if self._ulp and (is_tracked or node) and name not in _SELECTING:
            add_rounding_errors(func, args, kwargs, result, self._ulp, backward=node is not None)
        return result

    def _take_sides(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = {a.name: args[k] if k < len(args) else a.default_value for k, a in enumerate(func._schema.arguments)}
        given |= kwargs
        for point in _POINTS[name](given) if name in _POINTS else ():
            if point is not None:
                self._point(args[0], point)
        if name in _SHARING and len(func._schema.returns) == 1:
            self._shared(args[0], _SHARING[name], given.get("dim") or [])
        elif name == "linalg_vector_norm" and given["ord"] == math.inf and not args[0].is_complex():
            self._shared(args[0], args[0].sign(), given.get("dim") or [])

    def _point(self, operand: Tensor, point: Any) -> None:
        """Chooses for each element whether it is below the point, at it or above it."""
        if isinstance(point, Tensor):  # The one to move is one that has a gradient, and is not broadcast.
            operand, point = sorted((operand, point), key=lambda t: (not t.requires_grad, -t.numel()))
        if not operand.is_floating_point():
            return
        own = (operand > point).to(torch.int8) - (operand < point).to(torch.int8)
        point = torch.as_tensor(point, dtype=None if isinstance(point, Tensor) else torch.float64, device=own.device)
        sides = self._decided(Choice("point", self._kept(operand, point), own, torch.sign), operand)
        if (moves := sides != own).any():
            here, there = (tensor.expand(own.shape)[moves] for tensor in (operand, point))
            distance = torch.fmax((here - there).abs(), _least_step(there))
            self._move(operand, moves, there + sides[moves] * distance)

    def _shared(self, operand: Tensor, sign: Any, dims: list[int]) -> None:
        """Chooses which elements share the gradient of a maximum."""
        largest = functools.partial(torch.amax, dim=dims, keepdim=True)
        own = (scores := operand * sign) == largest(scores)
        winners = self._decided(Choice("shared", self._kept(scores), own, largest), operand)
        if (changes := largest(winners != own)).any():
            # Elements only move down. Raising a zero would open the ReLU that gave it, as autograd saves that result.
            level = -largest(-scores.masked_fill(~winners, math.inf))
            moves = changes & level.isfinite() & (scores >= level)
            self._move(operand, moves, (torch.where(winners, level, level - _least_step(level)) * sign)[moves])

    def _winner(self, func: Any, args: Any, kwargs: dict[str, Any], values: Tensor, indices: Tensor) -> None:
        """Chooses the element that gets the gradient of a maximum. The values are as good for one as for another."""

        def again(scores: Tensor) -> Tensor:
            return func(scores, *args[1:], **kwargs)[1]  # type: ignore[no-any-return]

        indices.copy_(self._decided(Choice("winner", self._kept(args[0], values), indices.clone(), again), args[0]))

    def _kept(self, *operands: Tensor) -> list[Tensor]:
        return [t.clone() if self._in_full else torch.empty_like(t, device="meta") for t in operands]

    def _decided(self, choice: Choice, operand: Tensor) -> Tensor:
        number = len(self.made)
        self.made.append(choice)
        if self._shake and (marks := self._shake(number, choice)) is not None:
            self._hooks.append(operand.register_hook(functools.partial(_shaken, marks)))
        decided = self._decide(number, choice) if self._decide else None
        return choice.own if decided is None else decided

    def _move(self, operand: Tensor, marks: Tensor, values: Tensor) -> None:
        saved = [self._cloned[1]] if self._cloned and self._cloned[0] is operand else []
        for tensor in (operand, *saved):
            spread = tensor.expand(marks.shape)
            places = (marks.nonzero() * torch.tensor(spread.stride(), dtype=torch.long, device=marks.device)).sum(1)
            memory_of(tensor.data)[places] = values.to(tensor.dtype)


def _least_step(values: Tensor) -> Tensor:
    return values.abs() * 2.0**-48 + 1e-100


def _shaken(marks: Tensor, gradient: Tensor) -> Tensor:
    size = gradient.nan_to_num(0, 0, 0).abs().amax()
    return gradient + marks * size * (torch.rand_like(gradient) + 1) * torch.randn_like(gradient).sign()
