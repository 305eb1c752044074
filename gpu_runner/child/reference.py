"""The child that holds the problem: it draws inputs, computes what is expected, and runs the baselines."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import UndecidedError
from gpu_runner.child.cases import INPUT_SETS, copied, random_state, refilled, resized
from gpu_runner.child.clock import Clock, strict_float32
from gpu_runner.child.loading import describe, load_problem
from gpu_runner.child.results import mutable_state, outputs_of
from gpu_runner.tolerance import Expected, expect


class Reference:
    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder
        self.baselines: dict[str, Callable[..., Any]] = {}
        self.clock: Clock | None = None

    def load(self, given: str) -> Tensor:
        """Returns the constructor's arguments."""
        strict_float32()
        self.loaded = load_problem(Problem.model_validate_json(given), self.device, self.folder)
        self.model, self.wide_model = self.loaded.model(), self.loaded.model().double()
        self.initial = copy.deepcopy(self.model.state_dict())
        self.inputs = self.loaded.inputs(0)
        self.own_leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in tree_flatten(self.inputs)[0]]
        self.baselines["eager"] = self.model
        return self.loaded.packed_init_args()

    def own_inputs(self) -> list[Any]:
        return self.inputs

    def case(self, name: str, seed: int, leading: dict[int, int]) -> dict[str, Any] | str:
        """Inputs, state and expected results; or why this input set is outside the reference's domain."""
        input_set = INPUT_SETS[name]
        reason = ""
        # The second draw keeps inputs positive and parameters as built, for logarithms and the like.
        for tame in (False, True):
            inputs = self._draw(name, seed, leading, tame)
            state = random_state(self.model, self.initial) if input_set.random_parameters and not tame else self.initial
            try:
                expected, updated = self._expect(inputs, state)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                if not input_set.random_parameters:
                    raise
                reason = f"the reference raises {describe(error).splitlines()[0]}"
                continue
            if any(_informative(e["exact"]) for e in expected if e["name"] not in updated):
                self.inputs = inputs
                return {"inputs": inputs, "state": dict(state), "expected": expected, "updated": updated}
            reason = "the reference is mostly NaN or infinite"
        return reason

    def _draw(self, name: str, seed: int, leading: dict[int, int], positive: bool) -> list[Any]:
        values = INPUT_SETS[name].values
        leaves, structure = tree_flatten(self.loaded.inputs(seed))
        places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        drawn = list(self.own_leaves)  # Scalar arguments are part of the problem, even if drawn at random.
        for position, k in enumerate(places):
            tensor = resized(leaves[k], leading[position]) if position in leading else leaves[k]
            drawn[k] = refilled(tensor, values, positive) if values else tensor
        return list(tree_unflatten(drawn, structure))

    def _expect(self, inputs: list[Any], state: dict[str, Tensor]) -> tuple[list[Expected], list[str]]:
        def run(
            model: torch.nn.Module, prepare: Callable[[Tensor], Tensor]
        ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
            model.load_state_dict(state)
            arguments = tree_map_only(Tensor, prepare, inputs)
            with _in_float64() if model is self.wide_model else contextlib.nullcontext():
                returned = model(*arguments)
            return outputs_of(returned), mutable_state(model, arguments)

        outputs, after = run(self.model, copied)
        before = {**after, **state, **mutable_state(torch.nn.Identity(), inputs)}
        updated = [name for name, value in after.items() if not _same(value, before[name])]
        results = [outputs | {name: after[name].clone() for name in updated}]
        for prepare in (_widened, _nudged):
            try:
                outputs, after = run(self.wide_model, prepare)
            except (RuntimeError, TypeError) as error:
                raise UndecidedError(
                    f"cannot be decided: the reference does not run in float64: {describe(error)}"
                ) from None
            results.append(outputs | {name: after[name].clone() for name in updated})
        return [expect(name, *(result[name] for result in results)) for name in results[0]], updated

    def compile(self) -> None:
        import torch._inductor.config

        # Inductor would otherwise spend seconds proving, in fresh interpreters, what the processor reports.
        torch._inductor.config.cpp.vec_isa_ok = True
        compiled = torch.compile(self.model, dynamic=False)
        compiled(*tree_map_only(Tensor, copied, self.inputs))
        self.baselines["torch.compile"] = compiled

    def time(self, baseline: str) -> float:
        self.clock = self.clock or Clock(self.device)
        model, inputs = self.baselines[baseline], self.inputs
        return self.clock.round_ms(lambda: model(*inputs))


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _informative(exact: Tensor) -> bool:
    return not exact.is_floating_point() or bool(exact.isnan().sum() * 2 <= exact.numel() and exact.isfinite().any())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else copied(tensor)


def _nudged(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return copied(tensor)
    single = tensor.float()
    # Towards zero or away from it at random. Zero itself is exact, and stays.
    towards = single * torch.empty_like(single).uniform_(0, 2).floor_().mul_(2)
    return _widened(tensor).add_(torch.nextafter(single, towards).sub_(single).nan_to_num_(0, 0, 0))


class _Promote(TorchDispatchMode):
    """Keeps a model that casts by hand, as in `x.float()`, from leaving float64."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def promote(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        return func(*tree_map(promote, args), **tree_map(promote, kwargs or {}))


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Promote():  # type: ignore[no-untyped-call]
            yield
    finally:
        torch.set_default_dtype(usual)
