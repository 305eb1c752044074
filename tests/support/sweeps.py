"""Long sweeps: The usual test targets run a sample of each, and `make test-sweeps` runs the rest."""

import random

import pytest


def sampled(cases, count):
    """Returns the cases as parameters. All but `count` of them are marked `sweep`."""
    chosen = random.Random(0).sample(range(len(cases)), count)
    return [pytest.param(case, marks=() if k in chosen else pytest.mark.sweep) for k, case in enumerate(cases)]


def swept(*cases):
    """Returns slow cases as parameters that are all marked `sweep`."""
    return sampled(cases, 0)
