"""`plan_model` and `optimize_model` with a training step as `run`."""

import copy
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from tests.support.backend import randn


class Classifier(nn.Module):
    def __init__(self, p):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(p))
        self.head = nn.Linear(32, 5)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), features, features[:, 0]


def loss_of(model, x, labels):
    logits, _, first = model(x)
    return F.cross_entropy(logits, labels) + first.mean()


def step_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(model, x, labels):
        optimizer.zero_grad()
        (loss := loss_of(model, x, labels)).backward()
        optimizer.step()
        scheduler.step()
        return loss

    return step, optimizer, scheduler


INPUTS = randn(16, 12), torch.arange(16) % 5


def test_a_training_step_is_planned_and_changes_nothing():
    model = Classifier(0.2)
    step, optimizer, scheduler = step_of(model)
    step(model, *INPUTS)

    def everything():
        gradients = [weight.grad for weight in model.parameters()]
        rates = optimizer.param_groups[0]["lr"], scheduler.last_epoch
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], gradients, rates])

    before = everything()
    plan = fusewright.plan_model(model, INPUTS, run=step, min_gain=0)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert plan.compiled_ms and any("backward" in group.name for group in plan.groups)


@pytest.mark.sweep
@pytest.mark.parametrize("p", [0.0, 0.2])
def test_the_exported_folder_trains(tmp_path, monkeypatch, p):
    monkeypatch.setattr("fusewright.model.campaign.FINAL_S", 0)
    monkeypatch.setattr("fusewright.model.campaign.NO_WHOLE_GAIN", 0)  # So small a model is no faster.
    model = Classifier(p)
    fast, receipt = fusewright.optimize_model(model, INPUTS, run=step_of(model)[0], out=tmp_path, progress=None)
    assert receipt.outputs.values > sum(weight.numel() for weight in model.parameters())
    spec = importlib.util.spec_from_file_location("trained_kernels", tmp_path / "__init__.py")
    spec.loader.exec_module(kernels := importlib.util.module_from_spec(spec))
    applied, theirs = kernels.apply(Classifier(p)), fast if p else model
    for rows in (16, 7):
        found = []
        for own in (applied, theirs):
            torch.manual_seed(rows)
            x = INPUTS[0][:rows]
            found.append(torch.autograd.grad(loss_of(own, x, INPUTS[1][:rows]), list(own.parameters())))
        torch.testing.assert_close(*found)
    assert kernels.counts(applied) == {"": (2, 0)}
    torch.testing.assert_close(applied.state_dict(), model.state_dict())
