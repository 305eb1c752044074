"""Estimates the memory that checking a problem at its own size takes, in all the processes together."""

import contextlib

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.hollow import Hollow
from gpu_runner.problem.imports.importing import leaving_no_fakes
from gpu_runner.problem.loading import load_problem
from gpu_runner.problem.results import mutable_state, outputs_of
from gpu_runner.problem.sizing import Footprint
from gpu_runner.verify.reference.choices import Choices
from gpu_runner.verify.reference.slicing import Sliced, is_worth_slicing, kept_as

GIVEN_COPIES, RESULT_COPIES, EXACT_COPIES = 8, 8, 4
"""The most copies that the reference, the kernel, the baselines and the supervisor hold at one time."""


def needed_bytes(problem: Problem, footprint: Footprint, folder: str) -> int:
    """A reference that makes choices or cannot be traced runs whole in float64, which takes far more."""
    if problem.backward or not is_worth_slicing(problem, footprint.given_bytes, folder):
        return footprint.needed_bytes
    # Whatever goes wrong here happens again in the real run, which reports it.
    with contextlib.suppress(Exception), leaving_no_fakes(), Hollow():
        loaded = load_problem(problem, "cpu", folder)
        model, inputs = loaded.model(), loaded.inputs(0)
        versions = {name: tensor._version for name, tensor in mutable_state(model, inputs).items()}
        with (seen := Choices()):
            outputs = outputs_of(model(*inputs))
        updated = {name: t for name, t in mutable_state(model, inputs).items() if t._version != versions.get(name)}
        if not seen.matter and (sliced := Sliced.trace(model, inputs, dict(model.state_dict()), updated)):
            results = (outputs | updated).values()
            copies = sum(
                RESULT_COPIES * t.nbytes + EXACT_COPIES * t.numel() * kept_as(t.dtype).itemsize for t in results
            )
            # Eager runs both as the reference and as a baseline.
            total = GIVEN_COPIES * footprint.given_bytes + copies + 2 * footprint.peak_bytes + sliced.peak_bytes
            return min(total, footprint.needed_bytes)
    return footprint.needed_bytes
