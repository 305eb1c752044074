"""A kernel that keeps the reference's parameters under other names."""

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.verify.candidate.renaming import adopt_names
from tests.support.written import cause

PROBLEM = """import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)
    def forward(self, x):
        return self.layer(x)
def get_inputs():
    return [torch.randn(4, 16)]
"""
KERNEL = """import torch
class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.b, self.w = torch.nn.Parameter(torch.zeros(16)), torch.nn.Parameter(torch.zeros(16, 16))
    def forward(self, x):
        return torch.addmm(self.b, x, self.w.T)
"""


def test_other_names_are_a_note_unless_the_check_is_strict(runner):
    job = VerifyJob(prepared=runner.prepare(Problem(source=PROBLEM)), source=KERNEL, timing=False, seed=1)
    verdict, says = runner.verify(job), "w for layer.weight, b for layer.bias"
    assert verdict.accepted and any(says in note for result in verdict.gates for note in result.notes), verdict.failure
    assert says in cause(runner.verify(job.model_copy(update={"strict": True})))


def test_parameters_of_one_shape_are_paired_by_name_and_then_in_order():
    model = torch.nn.ParameterDict([(name, torch.zeros(2)) for name in ("my_bias", "gamma", "other")])
    state = {"a.weight": torch.ones(2), "a.bias": torch.full([2], 2.0), "b.scale": torch.full([2], 3.0)}
    adopt_names(model, state)
    model.load_state_dict(state)
    assert [model[name][0].item() for name in ("gamma", "my_bias", "other")] == [1, 2, 3]
    assert model.state_dict().keys() == state.keys()


def test_a_parameter_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"it lacks conv.weight \[2, 3\]; the reference lacks weight \[3, 2\]"):
        adopt_names(torch.nn.Linear(2, 3, bias=False), {"conv.weight": torch.ones(2, 3)})
