"""Long sweeps: `make test` runs a seeded sample of each, and `make test-sweeps` runs the rest."""

import random

import pytest


def sampled(cases, count):
    """Returns the cases as parameters. All but `count` of them are marked `sweep`."""
    chosen = random.Random(0).sample(range(len(cases)), count)
    return [pytest.param(case, marks=() if k in chosen else pytest.mark.sweep) for k, case in enumerate(cases)]
