"""The scenarios of the autograd gate. They run alike in the kernel's process and in the reference's."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from gpu_runner.problem.backward.step import GRADIENT, Forward, TrainingStep, gradients_of, named_outputs, tiled
from gpu_runner.problem.cases import copied, copied_all
from gpu_runner.problem.dropout import seeded
from gpu_runner.problem.memory import bytes_of, overlap
from gpu_runner.problem.results import mutable_state, outputs_of
from gpu_runner.verify.candidate.conduct import Snapshot

Reply = dict[str, Any]
"""The `results`, which must equal those of one plain step on the same inputs, and the `faults` that were seen."""


class Scenarios:
    def __init__(
        self,
        step: TrainingStep,
        arguments: list[Any],
        updated: list[str],
        restore: Callable[[], object],
        with_its_masks: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        """`restore` puts back the state that a call updates. `with_its_masks` encloses each forward pass on these
        arguments, so that any dropout draws as it does in a plain step."""
        self._step, self._arguments, self._updated = step, arguments, updated
        self._restore, self._with_its_masks = restore, with_its_masks
        self._request = arguments[-1]

    def backward_twice(self) -> Reply:
        """Runs backward with `retain_graph`, looks for what that changed, and runs it again."""
        self._restore()
        arguments, saved = copied_all(self._arguments), list[Tensor]()
        given = mutable_state(self._step, arguments)
        before = Snapshot({name: tensor for name, tensor in given.items() if name not in self._updated})
        with _listing_saved(saved):
            forward = self._forward(arguments)
        faults = [f"its forward pass changed {change}" for change in before.changes()]
        outputs = {name: t.detach() for name, t in outputs_of(forward.returned).items()}
        held = Snapshot(given | outputs | _named_saved(saved, [*given.values(), *outputs.values()]))
        upstream = arguments[-1]["upstream_gradients"]
        first = gradients_of(forward, upstream, retain_graph=True)
        faults += [f"its backward pass changed {change}" for change in held.changes()]
        if faults:
            return {"results": {}, "faults": faults}
        # The caller owns a gradient, and may clip it or zero it in place.
        for gradient in first.values():
            if gradient.layout is torch.strided and not any(overlap(gradient, t) for t in given.values()):
                bytes_of(gradient).zero_()
        return self._reply(gradients_of(forward, upstream))

    def accumulate(self) -> Reply:
        """Adds two steps into `.grad`. The second has -2 times the upstream gradient, so the sum is exactly -1 times
        a step's gradient."""
        totals: dict[str, Tensor | None] = {}
        for factor in (1, -2):
            self._restore()
            forward = self._forward(copied_all(self._arguments))
            upstream = {name: factor * gradient for name, gradient in self._request["upstream_gradients"].items()}
            totals = _into_grad(forward.sources, totals, *_roots(forward, upstream))
        return self._reply({name: -total for name, total in totals.items() if total is not None})

    def two_forwards(self, other: list[Any], is_first: bool) -> Reply:
        """Makes two forward passes, and then their backward passes, with the one on these inputs first or last."""
        self._restore()
        own, other = copied_all(self._arguments), copied_all(other)
        if is_first:
            forward, second = self._forward(own), self._step.forward_pass(other[:-1], other[-1]["updates_inputs"])
        else:
            second, forward = self._step.forward_pass(other[:-1], other[-1]["updates_inputs"]), self._forward(own)
            gradients_of(second, other[-1]["upstream_gradients"])
        return self._reply(gradients_of(forward, own[-1]["upstream_gradients"]), forward)

    def reseeded_between(self, seed: int) -> Reply:
        """Makes a step in which torch's generator is given another seed between the two passes."""
        self._restore()
        arguments = copied_all(self._arguments)
        forward = self._forward(arguments)
        with seeded(seed):
            return self._reply(gradients_of(forward, arguments[-1]["upstream_gradients"]), forward)

    def only(self, names: list[str]) -> Reply:
        """Makes a step in which only these inputs and parameters require a gradient. With none, it is inference."""
        self._restore()
        arguments = copied_all(self._arguments)
        constant = [name for name in (*self._request["wanted"], *self._request["unused"]) if name not in names]
        with self._frozen(constant):
            forward = self._forward(arguments, constant)
            outputs = named_outputs(forward.returned)
            upstream = {
                name: t for name, t in arguments[-1]["upstream_gradients"].items() if outputs[name].requires_grad
            }
            gradients = gradients_of(forward, upstream) if upstream and names else {}
        return self._reply(gradients, forward, names)

    def second_derivative(self, is_upstream_constant: bool, left_out: list[str]) -> Reply:
        """Differentiates a fixed random weighting of the gradients, but for those `left_out`. The reply has the
        `refusal` if that raised, and names the `graphless` gradients, which could take no part."""
        self._restore()
        arguments = copied_all(self._arguments)
        forward, wanted = self._forward(arguments), self._request["wanted"]
        upstream = {
            k: t.requires_grad_(not is_upstream_constant) for k, t in arguments[-1]["upstream_gradients"].items()
        }
        roots, seeds = _roots(forward, upstream)
        try:
            with torch.enable_grad():
                sources = [forward.sources[name] for name in wanted]
                gradients = dict(
                    zip(wanted, torch.autograd.grad(roots, sources, seeds, create_graph=True), strict=True)
                )
            graphless = [name for name, gradient in gradients.items() if not gradient.requires_grad]
            weights = {name: _weights(gradient, k) for k, (name, gradient) in enumerate(gradients.items())}
            used = [name for name in wanted if name not in (*graphless, *left_out)]
            leaves = forward.sources | {
                f"the upstream gradient of {k}": t for k, t in upstream.items() if t.requires_grad
            }
            found = _into_grad(leaves, {}, [gradients[name] for name in used], [weights[name] for name in used])
        except Exception as error:  # noqa: BLE001  Any exception is a refusal.
            refusal = f"{type(error).__name__}: {error}".splitlines()[0]
            return {"results": {}, "faults": [], "refusal": refusal}
        results = {name: torch.zeros_like(leaves[name]) if t is None else t.to_dense() for name, t in found.items()}
        return {"results": results, "faults": [], "graphless": graphless}

    def _forward(self, arguments: list[Any], constant: Collection[str] = ()) -> Forward:
        with self._with_its_masks():
            return self._step.forward_pass(arguments[:-1], self._request["updates_inputs"], constant)

    @contextlib.contextmanager
    def _frozen(self, names: list[str]) -> Iterator[None]:
        state = self._step.state_dict(keep_vars=True)
        frozen = [state[name].requires_grad_(False) for name in names if name in state and state[name].requires_grad]
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_()

    def _reply(
        self, gradients: dict[str, Tensor], forward: Forward | None = None, wanted: list[str] | None = None
    ) -> Reply:
        wanted = self._request["wanted"] if wanted is None else wanted
        results = outputs_of(forward.returned) if forward else {}
        results |= {GRADIENT + name: gradients[name].to_dense() for name in wanted if name in gradients}
        faults = [f"{GRADIENT}{name} is None, and the reference has one" for name in wanted if name not in gradients]
        return {"results": {name: copied(tensor.detach()) for name, tensor in results.items()}, "faults": faults}


def _listing_saved(saved: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def _named_saved(saved: list[Tensor], named: list[Tensor]) -> dict[str, Tensor]:
    """Names the saved tensors that have no other name, by the order in which they were saved."""
    own = [(k, t) for k, t in enumerate(saved) if t.layout is torch.strided and not any(overlap(t, n) for n in named)]
    return {f"saved tensor {k}": tensor for k, tensor in own}


def _roots(forward: Forward, upstream: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the outputs and their upstream gradients. An output's size may depend on the inputs' values."""
    outputs = named_outputs(forward.returned)
    with torch.enable_grad():
        return [outputs[name] for name in upstream], [_like(t, outputs[name]) for name, t in upstream.items()]


def _like(gradient: Tensor, output: Tensor) -> Tensor:
    return gradient if gradient.shape == output.shape else tiled(gradient, output.shape)


def _into_grad(
    leaves: dict[str, Tensor], start: dict[str, Tensor | None], roots: list[Tensor], seeds: list[Tensor]
) -> dict[str, Tensor | None]:
    """Runs `.backward()` with each leaf's `.grad` at `start`, and takes the `.grad`s away again."""
    for name, leaf in leaves.items():
        leaf.grad = start.get(name)
    try:
        torch.autograd.backward(roots, seeds)
        return {name: leaf.grad for name, leaf in leaves.items()}
    finally:
        for leaf in leaves.values():
            leaf.grad = None


def _weights(like: Tensor, seed: int) -> Tensor:
    """Draws the same values in every process."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device, like.dtype)
