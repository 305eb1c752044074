"""The reference's side of the dropout and autograd gates. The supervisor calls these methods as `training.NAME`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.problem.backward.step import Request, TrainingStep, gradients_of, split_request
from gpu_runner.problem.cases import copied_all, distinct_elements, random_state, refilled, with_ties
from gpu_runner.problem.dropout import with_masks
from gpu_runner.problem.loading import Loaded, tensors_in
from gpu_runner.problem.memory import same_bits
from gpu_runner.problem.results import outputs_of
from gpu_runner.verify.candidate.scenarios import Reply, Scenarios
from gpu_runner.verify.dropout.masks import Draw, Found, applying, draws_of, placeholder, shapes_of
from gpu_runner.verify.dropout.recovery import Recovery, Trial

State = dict[str, Tensor]


class Training:
    recovery: Recovery

    def __init__(
        self,
        loaded: Loaded,
        step: TrainingStep,
        request: Request | None,
        initial: State,
        draw: Callable[[str, int, dict[int, int], bool], list[Any]],
    ) -> None:
        """`request` is the one that each case's is drawn from, and `draw` gives the arguments of an input set."""
        self._loaded, self._step, self._request, self._initial, self._draw = loaded, step, request, initial, draw
        self._found: dict[str, Found] = {}
        """The kernel's masks, by the inputs' shapes."""
        self._draws: list[Draw] = []
        self._shapes = ""
        """The shapes at which `recovery` is searching."""
        if request and draws_of(step, [*loaded.inputs(0), request]):
            request["seed"] = 0

    def use_seed(self, seed: int) -> bool:
        """Sets the seed that every call's dropout starts from, and returns whether there is any dropout."""
        if not (self._request and "seed" in self._request):
            return False
        self._request["seed"] = seed
        return True

    def standing(self, arguments: list[Any]) -> str | None:
        """Says whether the kernel's masks are known at these shapes. It is None if the problem has no dropout."""
        if not (self._request and "seed" in self._request):
            return None
        if not (found := self._found.get(shapes_of(arguments))):
            return "unknown"
        return "partly known" if found.unseen else "known"

    def masking(self, arguments: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Gives the dropouts of one forward pass the kernel's masks, or until those are known, fixed ones."""
        if not (standing := self.standing(arguments)):
            return contextlib.nullcontext()
        return with_masks(placeholder) if standing == "unknown" else applying(self._found[shapes_of(arguments)].kept)

    def begin_recovery(self, arguments: list[Any], seed: int) -> list[tuple[int, float]]:
        """Starts a search for the masks at these arguments' shapes, and returns each dropout's size and `p`."""
        trials = self._trials(arguments, seed)
        self._draws, self._shapes = draws_of(self._step, (first := next(trials)).arguments), shapes_of(arguments)
        wide = self._loaded.judged_model().double()
        self.recovery = Recovery(self._step, wide, self._draws, itertools.chain([first], trials), self._loaded.device)
        return [(draw.like.numel(), draw.p) for draw in self._draws]

    def adopt_known_generator(self) -> str | None:
        """Takes the masks of the generator that the kernel uses, if it is a known one, and returns its name."""
        name, found = self.recovery.by_known_generator() or (None, None)
        if found:
            self._found[self._shapes] = found
        return name

    def adopt_fit(self, limit_s: float) -> Found | None:
        if found := self.recovery.fit(limit_s):
            self._found[self._shapes] = found
        return found

    def depends_on_unseen(self, arguments: list[Any], state: State) -> bool:
        """Whether the results on these inputs rest on elements of the masks that were only assumed to be kept."""
        kept, unseen = self._found[shapes_of(arguments)]
        assert unseen
        flipped = [mask ^ guess for mask, guess in zip(kept, unseen, strict=True)]
        first, second = (self._results(arguments, state, applying(masks)).values() for masks in (kept, flipped))
        return not all(same_bits(a + 0, b + 0) for a, b in zip(first, second, strict=True))  # Adding 0 makes -0 into 0.

    def results(self, arguments: list[Any], state: State) -> dict[str, Tensor]:
        return self._results(arguments, state, self.masking(arguments))

    def scenario(self, arguments: list[Any], state: State, updated: list[str], name: str, *args: Any) -> Reply:
        restore = functools.partial(self._step.load_state_dict, state)
        scenarios = Scenarios(self._step, arguments, updated, restore, functools.partial(self.masking, arguments))
        reply: Reply = getattr(scenarios, name)(*args)
        return reply

    def using_only(self, arguments: list[Any], state: State, output: str) -> list[Any] | None:
        """Returns the arguments of a step whose loss uses only this output, or None if that gives no gradient."""
        *inputs, request = arguments
        self._step.load_state_dict(state)
        upstream = {output: request["upstream_gradients"][output]}
        forward = self._step.forward_pass(copied_all(inputs), request["updates_inputs"])
        wanted = list(gradients_of(forward, upstream))
        unused = [name for name in forward.sources if name not in wanted]
        return (
            [*inputs, request | {"upstream_gradients": upstream, "wanted": wanted, "unused": unused}]
            if wanted
            else None
        )

    def _results(self, arguments: list[Any], state: State, masks: Any) -> dict[str, Tensor]:
        self._step.load_state_dict(state)
        with masks:
            return outputs_of(self._step(*copied_all(arguments)))

    def _trials(self, like: list[Any], seed: int) -> Iterator[Trial]:
        """Yields random trials at these shapes. Every second one is the one before negated, so that an element behind
        a ReLU shows in one of the two. If that leaves the reference's domain, they are positive instead."""
        pairs = zip(tensors_in(split_request(like)[0]), tensors_in(self._loaded.inputs(0)), strict=True)
        leading = {k: len(given) for k, (given, own) in enumerate(pairs) if given.shape != own.shape}
        is_tame = False
        for number in itertools.count(seed):
            *inputs, request = self._draw("normal", number, leading, is_tame)
            state = with_ties(self._step, self._initial if is_tame else random_state(self._step, self._initial))
            arguments = [*inputs, request | {"seed": like[-1]["seed"]}]
            if number == seed and not self._is_finite(arguments, state):
                is_tame = True
                continue
            yield Trial(arguments, state)
            if not is_tame:
                yield Trial(tree_map_only(Tensor, _negated, arguments), state)

    def _is_finite(self, arguments: list[Any], state: State) -> bool:
        try:
            return all(result.isfinite().all() for result in self.results(arguments, state).values())
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return False


def _negated(tensor: Tensor) -> Tensor:
    return (
        refilled(tensor, lambda _: -distinct_elements(tensor).float(), False) if tensor.is_floating_point() else tensor
    )
