"""The autograd gate is fair to what eager does, and holds Fusewright's own kernels to more than other people's."""

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.verify.cascade import judge
from gpu_runner.verify.gates.autograd import Autograd
from gpu_runner.verify.gates.build import Build
from tests.support.generating import problem
from tests.support.sweeps import swept

X = "torch.randn(6, 16)"
EAGER = {
    "running statistics": problem("x: return self.norm(x).relu()", X, "self.norm = nn.BatchNorm1d(16)"),
    "state that steers": problem("x: return self.fc(x)", X, "self.fc = nn.utils.spectral_norm(nn.Linear(16, 16))"),
    "an input that is updated": problem("x, y: return x.mul_(2) * y", f"{X}, {X}"),
    "a gradient passed through": problem("x, y: return x + y, x.argmax(-1), y.view(-1)", f"{X}, {X}"),
    "tied and frozen weights": problem(
        "ids: return self.head(self.frozen(self.table(ids)))",
        "torch.randint(20, (7,))",
        "self.table, self.head = nn.Embedding(20, 16), nn.Linear(16, 20); self.head.weight = self.table.weight; "
        "self.frozen = nn.Linear(16, 16).requires_grad_(False)",
    ),
    "no second derivative": problem("q: return F.scaled_dot_product_attention(q, q, q)", "torch.randn(1, 2, 6, 8)"),
    "float16": problem("x: return x.softmax(-1)", f"{X}.half()"),
}
LAYER = problem("x: return torch.sin(self.fc(x))", X, "self.fc = nn.Linear(16, 16)")
SINE = """
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, dy):
        return dy.detach() * ctx.saved_tensors[0].detach().cos()
"""
ONCE = SINE.replace("    def backward", "    @torch.autograd.function.once_differentiable\n    def backward")
ON_CTX = SINE.replace("ctx.save_for_backward(x)", "ctx.slope = x.cos()").replace(
    "dy.detach() * ctx.saved_tensors[0].detach().cos()", "ctx.slope.mul_(dy).clone()"
)


def result_of(runner, reference, function="", strict=False):
    kernel = reference.replace("class Model", "class ModelNew").replace("torch.sin", "Sine.apply") + function
    prepared = runner.prepare(Problem(source=reference, dsl="cpp", backward=True))
    job = VerifyJob(prepared=prepared, source=kernel, timing=False, seed=1, strict=strict)
    return judge(runner.sandbox, job, lambda _: None, [Build(), Autograd()]).gates[-1]


@pytest.mark.parametrize("name", [*list(EAGER)[:1], *swept(*list(EAGER)[1:])])
def test_the_reference_itself_passes_even_as_a_kernel_of_our_own(runner, name):
    result = result_of(runner, EAGER[name], strict=True)
    assert (result.gate, result.passed) == ("autograd", True), result.detail


def test_an_opaque_backward_behind_a_layer_is_silently_wrong(runner):
    result = result_of(runner, LAYER, SINE)
    assert not result.passed and "second derivative with respect to input 0 is silently wrong" in result.detail


@pytest.mark.sweep
def test_once_differentiable_is_enough_for_others_and_not_for_us(runner):
    result = result_of(runner, LAYER, ONCE)
    assert result.passed and "with a constant upstream gradient" in result.notes[0]
    assert result_of(runner, LAYER, ONCE, strict=True).detail == result.notes[0]


@pytest.mark.sweep
def test_a_tensor_that_is_kept_on_ctx_and_overwritten_shows_in_the_second_backward(runner):
    result = result_of(runner, LAYER, ON_CTX)
    assert not result.passed and "backward twice" in result.detail and "the gradient of input 0" in result.detail
