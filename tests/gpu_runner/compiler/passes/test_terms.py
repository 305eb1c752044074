"""Several matmuls in one kernel: low-rank adapters, and the gradient of an input that several layers read."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.templates import Matmul
from gpu_runner.live import drop_in
from tests.support.generating import generate, problem
from tests.support.training_kernels import compiled_for_training, steps_agree
from tests.support.triton_on_cpu import emulating


class Adapted(nn.Module):
    def __init__(self, inputs, outputs, rank):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * 1.5


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = Adapted(50, 70, 4), Adapted(50, 70, 8)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.value(x)


def terms_in(program):
    """Lists the accumulator and the factor of each further term, for each matmul that has any."""
    matmuls = (nest.template for nest in program.nests if isinstance(nest.template, Matmul))
    return [[(term.result, term.scale) for term in matmul.terms] for matmul in matmuls if matmul.terms]


def test_adapters_share_their_base_layers_accumulator_in_both_passes():
    torch.manual_seed(0)
    model, x = Gated(), torch.randn(3, 41, 50)
    compiled = compiled_for_training(model, x)
    backward = compiled.backwards[0]
    assert terms_in(compiled.program) == [[(0, 1.5)]] * 2 and terms_in(backward) == [[(0, 1)] * 3]
    # Each layer's upstream gradient is stored, and no scaled copy of it.
    assert sum(len(nest.writes) for nest in backward.nests if not nest.template) == 2
    ours = drop_in(compiled.source, model)
    for batch in (3, 9):
        steps_agree(ours, model, torch.randn(batch, 41, 50))


LAYERS = "self.a, self.b, self.c = nn.Linear(40, 37), nn.Linear(5, 37), nn.Linear(21, 37, bias=False)"


def generated(form, rows, **options):
    inputs = f"torch.randn({rows}, 40), torch.randn({rows}, 5), torch.randn({rows}, 21)"
    return generate(problem(f"x, y, z: return {form}", inputs, LAYERS), **options)


@pytest.mark.sweep
def test_a_term_that_is_masked_has_an_accumulator_of_its_own():
    kernel = generated(
        "self.a(x) + self.b(y) * (x[:, :37] > 0) + self.c(z) * 3", 61, schedule=Schedule(products=True, holds=True)
    )
    assert terms_in(kernel.program) == [[(0, 3), (1, 1)]] and kernel.program.frozen == 3
    kernel.check(("own inputs", "random parameters", "NaNs", "infinities"))


@pytest.mark.sweep
def test_a_sum_that_is_read_out_of_order_is_stored_by_one_kernel():
    form = "(s := self.a(x) + 2 * self.c(z)) * s.roll(5, 1), F.pad(s, (2, 1)).amax(0)"
    kernel = generated(form, 9, schedule=Schedule(products=True))
    assert terms_in(kernel.program) == [[(0, 2)]] and sum(bool(nest.template) for nest in kernel.program.nests) == 1
    kernel.check(("own inputs", "NaNs"))


@pytest.mark.sweep
@pytest.mark.parametrize("dsl", ["cpp", "triton"])
@pytest.mark.parametrize(
    ("form", "rows"),
    [
        ("self.a(x) + self.b(y) * (x[:, :37] > 0) + self.c(z) * 3", 3),
        ("F.linear(x, self.a.weight) * 0.5 + self.b(y) + self.c(z) * 3", 32),
        ("(s := self.c(z)) + self.a(x) + self.b(y), s * s", 70),
    ],
)
def test_sums_of_matmuls_are_one_kernel(form, rows, dsl):
    kernel = generated(form, rows, dsl=dsl, schedule=Schedule(products=True))
    assert [len(terms) for terms in terms_in(kernel.program)] == [2] and len(kernel.program.steps) == 1
    with emulating() if dsl == "triton" else nullcontext():
        kernel.check(("own inputs", "NaNs"))
