"""The child that holds the problem: it draws inputs and computes what is expected of them."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import UndecidedError
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.backward.step import is_gradient, split_request
from gpu_runner.problem.backward.upstream import redrawn, request_for
from gpu_runner.problem.cases import (
    EVERY_SET,
    copied,
    copied_all,
    random_state,
    refilled,
    resized,
    spiked,
    swapped,
    with_ties,
)
from gpu_runner.problem.feed import Feed
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.loading import describe, load_problem, tensors_in
from gpu_runner.problem.memory import is_large, releasing_device_memory, same_bits
from gpu_runner.problem.precision import SparingZeros, in_float64, nudged, raised, rounding_error, set_tf32, widened
from gpu_runner.problem.results import (
    as_real,
    form_of,
    is_dense,
    mutable_state,
    named_inputs,
    outputs_of,
    sharing,
    strides_of,
)
from gpu_runner.problem.special import Placing, finite_share, overflows, placed, placings
from gpu_runner.verify.draws import Drawing, Replaying
from gpu_runner.verify.reference.choices import Choice, Choices, Decide, following, ranking_of
from gpu_runner.verify.reference.kinks import Kinks, Shake
from gpu_runner.verify.reference.outcomes import Judgement
from gpu_runner.verify.reference.reconsidering import Rerun, reconsidered
from gpu_runner.verify.reference.slicing import Sliced, is_worth_slicing
from gpu_runner.verify.reference.training import Training
from gpu_runner.verify.tolerance import as_gradient, expect

FEW = 16
"""Over fewer elements than this, the largest error that one random nudge causes may be small by luck."""
_OUTSIDE_ITS_DOMAIN = (RuntimeError, ValueError, IndexError, AssertionError)
Case = dict[str, Any]
"""`inputs` and `state`; the `expected` results, those `updated` in place, their `forms`, `sharing` and `strides`;
and whether the reference `chooses`, so that a result which differs may yet be right. If it samples, the
call's `seed`, and a digest of the `generator` after it."""


class _Run(NamedTuple):
    returned: Any
    outputs: dict[str, Tensor]
    after: dict[str, Tensor]
    written: list[str]
    """What the call wrote to, even if these inputs happened to leave it as it was."""
    choices: list[Choice]
    behind: dict[str, int]
    """For each output of indices, the number of the choice that made it."""
    weighs_special_values: bool

    def results(self, updated: list[str]) -> dict[str, Tensor]:
        """Returns the outputs and what was updated. The model's own state is copied, since the next run changes it."""
        kept = {name: self.after[name] for name in updated}
        return self.outputs | {name: t if name.startswith("input ") else t.clone() for name, t in kept.items()}


class Reference:
    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder

    def load(self, given: str) -> Tensor:
        """Loads the problem, and returns the constructor's arguments."""
        problem = Problem.model_validate_json(given)
        self.loaded = load_problem(problem, self.device, self.folder)
        self.model = self.loaded.judged_model()
        self._wide_model: torch.nn.Module | None = None
        set_tf32(self.loaded.problem.tf32)
        self.initial = copy.deepcopy(self.model.state_dict())
        self.inputs, self.state = self.loaded.judged_inputs(0), self.initial
        own, self._request = split_request(self.inputs)
        self.training = Training(self.loaded, self.model, self._request, self.initial, self._draw)
        self._example = None if is_large(tensors_in(own)) else own
        self._ordinary: tuple[list[Any], dict[str, Tensor]] = [], {}
        """The inputs and the state that special values are put into."""
        self.own_leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in tree_flatten(own)[0]]
        floats = {t.dtype for t in tensors_in([self.inputs, dict(self.initial)]) if t.is_floating_point()}
        self._expect_one = functools.partial(expect, in_double=floats == {torch.float64})
        self._ulp = rounding_error(floats)
        self._chooses: bool | None = None
        """Whether the forward pass makes choices that matter. The first run finds out."""
        self._rounds_to_fp8 = self._samples = False
        self._seed, self._drawing = 0, Drawing("cpu", 0)
        """The seed of the case that is being made, and what eager drew in its latest run."""
        self._sliced: dict[str, Sliced | None] = {}
        """The forward pass in slices, for each set of shapes."""
        given_bytes = sum(tensor.nbytes for tensor in tensors_in([self.inputs, dict(self.initial)]))
        self._is_large = not problem.backward and is_worth_slicing(problem, given_bytes, self.folder)
        return self.loaded.packed_init_args()

    def own_inputs(self) -> list[Any]:
        return self.inputs

    def case(self, name: str, seed: int, leading: dict[int, int], same_state: bool = False) -> Case | str:
        """Returns a case from the named input set, or the reason why that set is outside the reference's domain."""
        input_set = EVERY_SET[name]
        reason, self._ordinary, self._seed = "", ([], {}), seed + 1  # Or the noise would repeat the inputs.
        # The second draw keeps inputs positive and parameters as built, for logarithms and the like.
        for tame in (False, True):
            inputs, state = self._draw(name, seed, leading, tame), self.state if same_state else self.initial
            if input_set.random_parameters and not (tame or same_state):
                state = random_state(self.model, self.initial)
            case = self._try(inputs, state) if input_set.random_parameters else self._case(inputs, state)
            if not isinstance(case, str):
                return case
            reason = case
        return reason

    @releasing_device_memory()
    def special_placings(self, seed: int) -> list[Placing]:
        """Draws ordinary inputs, and says where special values should go in them."""
        for name, tame in (("normal", False), ("normal", True), ("own inputs", True)):
            inputs = self._draw(name, seed, {}, tame)
            self._ordinary = inputs, state = inputs, self.initial if tame else random_state(self.model, self.initial)
            if finite_share(usual := self._eager_outputs(inputs, state)) >= 0.5:
                break
        own = split_request(inputs)[0]
        return list(placings(own, usual, lambda placing: self._eager_outputs(placed(inputs, placing, seed), state)))

    def case_of(self, inputs: list[Any], state: dict[str, Tensor]) -> Case | str:
        """Returns the case of these values, even if its results are mostly not finite."""
        inputs, state = tree_map_only(Tensor, lambda t: t.to(self.device), (inputs, state))
        return self._try(inputs, state, is_special=True)

    def special_case(self, placing: Placing, seed: int) -> Case | str:
        (inputs, state), self._seed = self._ordinary, seed
        return self._try(placed(inputs, Placing(*placing), seed), state, is_special=True)

    def without_special_values(self, updated: list[str]) -> dict[str, Tensor]:
        """Returns the float64 results on the inputs that the special values were put into."""
        like = self._run(*self._ordinary, copied).results(updated) if self._is_large else {}
        results = self._wide_run(*self._ordinary, widened, like, updated).results(updated)
        return {name: as_real(t) for name, t in results.items()}

    def _eager_outputs(self, inputs: list[Any], state: dict[str, Tensor]) -> list[Tensor]:
        try:
            return [t for name, t in self._run(inputs, state, copied).outputs.items() if not is_gradient(name)]
        except _OUTSIDE_ITS_DOMAIN:
            return []

    def edited(self, target: str, seed: int) -> Case | str:
        """Returns the latest case with a few elements changed: in one input, the `parameters`, or their `order`."""
        reason, self._seed = "", seed
        for edit in (swapped,) if target == "order" else (spiked, swapped):
            torch.manual_seed(seed)
            inputs, state = latest = self.inputs, self.state
            if target == "parameters":
                weights = dict(self.model.named_parameters(remove_duplicate=False))
                tables = [k for k, v in state.items() if isinstance(v, Tensor) and not v.is_floating_point()]
                state = {k: edit(v) if k in weights or k in tables else v for k, v in state.items()}
            else:
                chosen = {id(t): edit(t) for name, t in named_inputs(inputs).items() if target in (name, "order")}
                inputs = tree_map_only(Tensor, lambda t, chosen=chosen: chosen.get(id(t), t), inputs)  # type: ignore[misc]
            if edit is spiked and self._chooses and overflows(self._eager_outputs, (inputs, state), latest):
                continue  # Eager would choose among NaNs and infinities that the float64 run does not have.
            if not isinstance(case := self._try(inputs, state), str):
                return case
            reason = case
        return reason

    def with_new_state(self, seed: int) -> Case | str:
        """Returns the latest case with every parameter and float buffer drawn again."""
        torch.manual_seed(seed)
        return self._try(self.inputs, random_state(self.model, self.initial))

    def timed_case(self, seed: int, ripple: float) -> Case | str:
        """Returns the case that a `Feed` makes from the latest with this seed. It does not become the latest."""
        base, feed, self._seed = self.inputs, Feed(self.inputs, ripple), seed
        feed.fill(seed)
        try:
            return self._try(feed.inputs, self.state)
        finally:
            self.inputs = base

    @releasing_device_memory()
    def tolerates(self, seed: int, ripple: float) -> bool:
        """Whether the latest case stays in the reference's domain when a `Feed` varies it this much."""
        feed = Feed(self.inputs, ripple)
        feed.fill(seed)
        return any(map(_informative, self._eager_outputs(feed.inputs, self.state)))

    def _draw(self, name: str, seed: int, leading: dict[int, int], positive: bool) -> list[Any]:
        values = EVERY_SET[name].values
        keeps_nothing = values and all(tensor.is_floating_point() for tensor in tensors_in(self.inputs))
        torch.manual_seed(seed)
        leaves, structure = tree_flatten((keeps_nothing and self._example) or self.loaded.inputs(seed))
        places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        drawn = list(self.own_leaves)  # Scalar arguments are part of the problem, even if drawn at random.
        for position, k in enumerate(places):
            tensor = resized(leaves[k], leading[position]) if position in leading else leaves[k]
            drawn[k] = refilled(tensor, values, positive) if values else tensor
        inputs, request = list(tree_unflatten(drawn, structure)), self._request
        if not request:
            return inputs
        if EVERY_SET[name].last_output_only:
            request = request_for(self.model, copied_all(inputs), self.loaded.problem.filename, last_only=True)
        return [*inputs, redrawn(request, EVERY_SET[name].upstream_gradient)]

    def _try(self, inputs: list[Any], state: dict[str, Tensor], is_special: bool = False) -> Case | str:
        try:
            return self._case(inputs, state, is_special)
        except _OUTSIDE_ITS_DOMAIN as error:
            return f"the reference raises {describe(error).splitlines()[0]}"

    @releasing_device_memory()
    def _case(self, inputs: list[Any], state: dict[str, Tensor], is_special: bool = False) -> Case | str:
        state = with_ties(self.model, state)
        case, runs = self._examined(inputs, state, is_special)
        outputs = [e["exact"] for e in case["expected"] if e["name"] in runs[0].outputs and not is_gradient(e["name"])]
        if not is_special and not any(map(_informative, outputs)):
            return "the reference is mostly NaN or infinite"
        self.inputs, self.state = inputs, state
        return case

    def _examined(
        self, inputs: list[Any], state: dict[str, Tensor], is_special: bool, in_full: bool = False
    ) -> tuple[Case, list[_Run]]:
        """Builds a case. The float64 runs follow eager's choices, so that a flipped choice does not pass for noise."""
        if self._chooses is None:
            self._find_choices(inputs, state)
        runs = [eager := self._run(inputs, state, copied, choices=self._choices(None, in_full))]
        before = {**eager.after, **state, **named_inputs(inputs)}
        updated = [k for k, value in eager.after.items() if k in eager.written or not same_bits(value, before[k])]
        shared, as_eager = sharing(eager.outputs, eager.after), following(eager.choices)
        results = [eager.results(updated)]
        eager.after.clear()  # Its copies of the inputs, like those of the other runs, are large.
        variants = [(widened, False), (nudged, False)]
        if any(t.is_floating_point() and t.numel() < FEW for t in eager.outputs.values()):
            variants.append((raised, False))
        if any(is_gradient(name) and t.numel() < FEW for name, t in eager.outputs.items()):
            variants += [(nudged, False)] * 2
        if self.loaded.problem.tf32:
            variants.append((widened, True))

        def wide_run(prepare: Callable[[Tensor], Tensor], in_tf32: bool) -> _Run:
            run = functools.partial(self._wide_run, inputs, state, prepare, results[0], updated, in_tf32)
            if self._request and prepare is nudged:
                with contextlib.suppress(RuntimeError):  # A rounding error may take a probability above 1.
                    return run(self._choices(as_eager, in_full, rounding=True))
            return run(self._choices(as_eager, in_full))

        for prepare, in_tf32 in variants:
            try:
                runs.append(run := wide_run(prepare, in_tf32))
            except (RuntimeError, TypeError) as error:
                cause = f"the reference does not run in float64: {describe(error)}"
                raise UndecidedError(f"cannot be decided: {cause}") from None
            results.append(run.results(updated))
            run.after.clear()
        expected = {name: self._expect_one(name, *(result[name] for result in results)) for name in results[0]}
        rounded = [result for (prepare, _), result in zip(variants, results[1:], strict=True) if prepare is nudged]
        for name in filter(is_gradient, eager.outputs):
            expected[name] = as_gradient(expected[name], [result[name] for result in rounded], self._ulp > 1e-6)
        if is_special and runs[1].weighs_special_values:
            with SparingZeros():  # type: ignore[no-untyped-call]
                choices = self._choices(as_eager)
                spared = self._wide_run(inputs, state, widened, results[0], updated, choices=choices).results(updated)
            for name, exact in spared.items():
                if exact.is_floating_point() and not is_gradient(name):
                    expected[name]["sparing"] = self._expect_one(name, exact.to(results[0][name].dtype), exact, exact)
        for name in eager.outputs:
            if all(name in run.behind for run in runs):
                made, like = [run.choices[run.behind[name]] for run in runs], expected[name]["exact"]
                expected[name]["ranking"] = ranking_of(made, self._expect_one)
                expected[name]["exact"] = made[1].own.reshape(like.shape).to(like.dtype)
        return {
            "inputs": inputs,
            "state": dict(state),
            "expected": list(expected.values()),
            "updated": updated,
            "seed": self._seed if self._samples else None,
            "generator": self._drawing.digest if self._samples else None,
            "masks": self.training.standing(inputs),
            "forms": [form_of(eager.returned, as_if_plain) for as_if_plain in (True, False)],
            "sharing": shared,
            "dense": [name for name, output in eager.outputs.items() if is_dense(output)],
            "strides": {name: strides_of(output) for name, output in eager.outputs.items()},
            "chooses": any(choice.kind != "pool" for choice in eager.choices),
        }, runs

    @releasing_device_memory()
    def reconsider(self, case: Case, results: dict[str, Tensor], stress: bool) -> Judgement:
        """Judges results that differ from the case's, given any valid way to make the reference's choices."""
        inputs, state = tree_map_only(Tensor, lambda t: t.to(self.device), (case["inputs"], case["state"]))
        self._seed = case["seed"] or 0
        torch.manual_seed(0)
        runs = self._examined(inputs, state, is_special=False, in_full=True)[1]

        def rerun(decide: Decide, shake: Shake | None) -> Rerun:
            try:
                run = self._run(inputs, state, widened, choices=self._choices(decide, True, shake=shake))
            except _OUTSIDE_ITS_DOMAIN:
                return Rerun({}, [], {})
            return Rerun(run.results(case["updated"]), run.choices, run.behind)

        choices = [run.choices for run in runs]
        return reconsidered(case["expected"], results, stress, choices, runs[1].behind, self._expect_one, rerun)

    def _choices(
        self, decide: Decide | None = None, in_full: bool = False, rounding: bool = False, shake: Shake | None = None
    ) -> Choices:
        if not self._request:
            return Choices(decide, in_full, self._rounds_to_fp8)
        return Kinks(decide, in_full, self._rounds_to_fp8, self._ulp if rounding else 0, shake)

    def _find_choices(self, inputs: list[Any], state: dict[str, Tensor]) -> None:
        trial = self._run(inputs, state, copied, choices=(seen := self._choices()))
        self._chooses, self._rounds_to_fp8 = bool(trial.behind) or seen.matter, seen.reads_its_fp8
        self._samples = bool(self._drawing.noise)
        narrowest = max(seen.fp8_sources, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
        self._expect_one = functools.partial(self._expect_one, before_fp8=narrowest)

    def _wide_run(
        self,
        inputs: list[Any],
        state: dict[str, Tensor],
        prepare: Callable[[Tensor], Tensor],
        like: dict[str, Tensor],
        updated: list[str],
        in_tf32: bool = False,
        choices: Choices | None = None,
    ) -> _Run:
        """Runs in float64: in slices if the problem is large and makes no choices. `like` has eager's results."""
        key = repr([updated, [(t.shape, t.stride()) for t in tensors_in(inputs)]])
        if key not in self._sliced and self._is_large and not (self._chooses or self._samples):
            self._sliced[key] = Sliced.trace(self.model, inputs, state, updated)
        if not (sliced := self._sliced.get(key)):
            return self._run(inputs, state, prepare, in_tf32, choices)
        results, weighs_special_values = sliced.run(inputs, state, prepare, in_tf32, like)
        after = {name: results.pop(name) for name in updated}
        return _Run(None, results, after, updated, [], {}, weighs_special_values)

    def _run(
        self,
        inputs: list[Any],
        state: dict[str, Tensor],
        prepare: Callable[[Tensor], Tensor],
        in_tf32: bool = False,
        choices: Choices | None = None,
    ) -> _Run:
        is_wide, choices = prepare is not copied, choices or self._choices()
        if is_wide and self._wide_model is None:
            self._wide_model = self.loaded.judged_model().double()
        model = self._wide_model if is_wide else self.model
        assert model is not None
        model.load_state_dict(state)
        arguments = tree_map_only(Tensor, prepare, inputs)
        versions = {name: tensor._version for name, tensor in mutable_state(model, arguments).items()}
        with (
            in_float64(in_tf32, self._rounds_to_fp8) if is_wide else contextlib.nullcontext() as promoting,
            model.framework.in_float64() if is_wide and isinstance(model, Adapter) else contextlib.nullcontext(),
            contextlib.nullcontext() if self._chooses is False and not self._request else choices,
            self.training.masking(inputs),
            self._draws(is_wide),
        ):
            returned = model(*arguments)
        outputs, after = outputs_of(returned), mutable_state(model, arguments)
        written = [name for name, tensor in after.items() if tensor._version != versions.get(name)]
        behind = {name: number for name, output in outputs.items() if (number := choices.behind(output)) is not None}
        weighs_special_values = bool(promoting and promoting.weighs_special_values)
        return _Run(returned, outputs, after, written, choices.made, behind, weighs_special_values)

    def _draws(self, is_wide: bool) -> contextlib.AbstractContextManager[object]:
        if self._request or not (self._samples or self._chooses is None):
            return contextlib.nullcontext()
        if is_wide:
            return Replaying(self._drawing.noise)
        self._drawing = Drawing(self.device, self._seed)
        return self._drawing


def _informative(exact: Tensor) -> bool:
    exact = computable(exact)
    if not exact.is_floating_point() or (exact.numel() and exact.sum().isfinite()):
        return True
    return bool(exact.isnan().count_nonzero() * 2 <= exact.numel() and exact.isfinite().any())
