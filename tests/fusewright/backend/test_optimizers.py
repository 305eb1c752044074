"""An optimizer's step through the back end."""

import copy
import re

import pytest
import torch
from torch import nn, optim

from gpu_runner.compiler.ir.nest import size
from tests.support import triton_on_cpu
from tests.support.backend import built, left, randn
from tests.support.sweeps import swept
from tests.support.training import trained

OPTIMIZERS = {
    "adamw": lambda weights: optim.AdamW(weights, torch.tensor(1e-2)),
    "adamw foreach": lambda weights: optim.AdamW(weights, 1e-2, foreach=True),
    "adamw fused": lambda weights: optim.AdamW(weights, 1e-2, fused=True),
    "amsgrad": lambda weights: optim.Adam(weights, 1e-2, weight_decay=0.1, amsgrad=True, foreach=True),
    "nesterov": lambda weights: optim.SGD(weights, 1e-2, 0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "rmsprop": lambda weights: optim.RMSprop(weights, momentum=0.5, centered=True),
    "adagrad": lambda weights: optim.Adagrad(weights, foreach=True),
    "nadam": lambda weights: optim.NAdam(weights, foreach=True),
}


def stepped(name, **options):
    """Takes three steps both ways, and returns the compiled step."""
    theirs = nn.ParameterList([randn(30, 70), randn(11), randn(6, 5, 3, 3), randn(50, 9)])
    ours = copy.deepcopy(theirs)
    steps = OPTIMIZERS[name](theirs).step, trained(OPTIMIZERS[name](ours).step, **options)
    for k in range(3):
        for weights, step in zip((theirs, ours), steps, strict=True):
            for weight in weights:
                weight.grad = (randn(*weight.shape) + k).sin()
            step()
    torch.testing.assert_close(list(ours), list(theirs))
    return steps[1]


@pytest.mark.parametrize("name", ["adamw foreach", *swept(*sorted(OPTIMIZERS.keys() - {"adamw foreach"}))])
def test_a_step_is_one_native_call_that_passes_over_each_parameter_once(name):
    step = stepped(name)
    executable = built(step)[-1].executable
    assert not left(step) and len(re.findall(r"_lib\.run", executable.source)) == 1
    sizes = [size(nest.outer).example for nest in executable.compiled.program.nests]
    assert sorted(n for n in sizes if n > 1) == [11, 270, 450, 2100]


def test_in_triton_one_launch_updates_every_parameter():
    with triton_on_cpu.emulating():
        step = stepped("adamw foreach", triton=True)
    launches = re.findall(r"_nest\w+\[", built(step)[-1].executable.source.partition("def call")[2])
    assert len(launches) == 2  # The second advances the step counters, which the first reads.


def test_clipping_the_gradients_is_compiled_too():
    def clip(weights):
        return nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)

    theirs, ours = ([nn.Parameter(randn(n, 7)) for n in (3, 40)] for _ in range(2))
    for weight in (*theirs, *ours):
        weight.grad = weight.detach() * 3
    torch.testing.assert_close((step := trained(clip))(ours), clip(theirs))
    torch.testing.assert_close([weight.grad for weight in ours], [weight.grad for weight in theirs])
    assert not left(step)
