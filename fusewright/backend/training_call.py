"""Runs a forward and a backward graph as one autograd node. Exported folders copy this, so it needs only torch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Half = Callable[[list[Any]], Sequence[Any]]


class Wiring(NamedTuple):
    """The forward graph returns its outputs, any bases that those are views of, saved tensors, and saved sizes. The
    backward graph takes the sizes, the tensors and the upstream gradients, and returns a gradient for each input."""

    outputs: int
    results: int
    """The outputs and the bases."""
    sizes: int
    upstream: Sequence[tuple[int, Sequence[int]]]
    """For each upstream gradient, its result, and its axes from the outermost in memory to the innermost."""
    views: Sequence[tuple[int, int]]
    """Each output that is a view, with its base among the results, or else among the inputs, counted from the end."""

    def arguments(self, saved: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        split = len(saved) - self.sizes
        return [*saved[split:], *saved[:split], *(_laid_out(gradients[k], order) for k, order in self.upstream)]


def _laid_out(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(list(order)).contiguous().permute([order.index(axis) for axis in range(len(order))])


def call_with_gradients(forward: Half, backward: Half, wiring: Wiring, args: Sequence[Any]) -> list[Any]:
    results = list(_Node.apply(forward, backward, wiring, *args))  # type: ignore[no-untyped-call]
    for k, place in wiring.views:
        view, base = results[k], args[place] if place < 0 else results[place]
        results[k] = base.as_strided(view.shape, view.stride(), view.storage_offset())
    return results[: wiring.outputs]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Half, backward: Half, wiring: Wiring, *args: Any) -> Any:
        made = [value.detach() if isinstance(value, Tensor) else value for value in forward(list(args))]
        results, split = made[: wiring.results], len(made) - wiring.sizes
        ctx.half, ctx.wiring, ctx.sizes = backward, wiring, made[split:]
        ctx.save_for_backward(*made[wiring.results : split])
        wanted = {k for k, _ in wiring.upstream}
        ctx.mark_non_differentiable(*(t for k, t in enumerate(results) if isinstance(t, Tensor) and k not in wanted))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        refuse_create_graph()
        args = ctx.wiring.arguments([*ctx.saved_tensors, *ctx.sizes], gradients)
        ctx.maybe_clear_saved_tensors()
        return None, None, None, *ctx.half(args)


def refuse_create_graph(*_: Any) -> None:
    """Call this during a backward pass, in which gradients are on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "Fusewright: a compiled backward pass cannot be differentiated, so create_graph=True is refused. "
            "Call the model uncompiled for that loss, or under torch.compiler.set_stance('force_eager')"
        )
