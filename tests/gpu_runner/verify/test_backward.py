"""`fusewright verify --backward`, from the command to the verdict."""

import functools
import json
from pathlib import Path

import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError
from gpu_runner.measure.baselines import Baselines
from gpu_runner.problem.backward.step import GradientError, TrainingStep
from gpu_runner.problem.backward.upstream import request_for
from gpu_runner.problem.results import outputs_of
from gpu_runner.verify.cascade import judge
from gpu_runner.verify.gates.behaviour import Behaviour
from gpu_runner.verify.gates.build import Build
from gpu_runner.verify.gates.values import Values
from gpu_runner.verify.operators import standing
from tests.support.generating import problem
from tests.support.timings import disturb, fewest_repeats, time_briefly

RIGHT = "return x @ self.a @ self.b"
PROBLEM = problem(
    f"x: {RIGHT}",
    "torch.randn(64, 16)",
    "self.a, self.b = nn.Parameter(torch.randn(16, 32)), nn.Parameter(torch.randn(32, 16))",
)
FUNCTION = """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, a, b):
        ctx.save_for_backward(x, a, b)
        {forward}
        return x @ a @ b

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        x, a, b = ctx.saved_tensors
        {backward}
        dx, da, db = g @ b.T @ a.T, x.T @ (g @ b.T), (x @ a).T @ g
        return {gradients}
"""
SCRATCH = """
import threading
held = threading.local()
def scratch():
    held.bytes = getattr(held, "bytes", None) or bytearray(30_000_000)
"""


def kernel(gradients="dx, da, db", forward="", backward=""):
    model = PROBLEM.replace("class Model", "class ModelNew").replace(RIGHT, "return Fused.apply(x, self.a, self.b)")
    return model + FUNCTION.format(gradients=gradients, forward=forward, backward=backward)


def test_the_verdict_times_both_passes_and_gives_peak_and_saved_memory(cli, monkeypatch):
    time_briefly(monkeypatch)
    disturb(monkeypatch, None)
    Path("p.py").write_text(PROBLEM)
    Path("k.py").write_text(kernel(forward="scratch(); ctx.kept = torch.empty(1000)") + SCRATCH)
    done = cli("verify", "p.py", "k.py", "--dsl", "cpp", "--backward", "--json")
    verdict, timing = done.json, done.json["timing"]
    assert (done.code, verdict["backward"], verdict["outcome"]) == (0, True, "kernel"), done.out
    assert (timing["saved_bytes"], timing["baselines"]["eager"]["saved_bytes"]) == (4000, 64 * 32 * 4)
    assert timing["peak_bytes"] > 29_000_000 > timing["baselines"]["eager"]["peak_bytes"]
    assert timing["roofline"]["operations"] == 3 * 2 * (2 * 64 * 16 * 32)
    assert "4 kB of saved memory (eager: 8.19 kB)" in verdict["diagnosis"]
    Path("earlier.json").write_text(json.dumps(verdict | {"backward": False}))
    refused = cli("verify", "p.py", "k.py", "--dsl", "cpp", "--backward", "--against", "earlier.json")
    assert refused.code == 2 and "taken without --backward" in refused.err


def test_the_compiled_baseline_is_the_model_compiled_and_differentiated_like_eager(monkeypatch, tmp_path):
    monkeypatch.setattr(Baselines, "_set_up_inductor", lambda _: None)
    monkeypatch.setattr(
        "gpu_runner.measure.baselines.torch.compile", functools.partial(_compile_plainly, torch.compile)
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    baselines = Baselines("cpu", str(tmp_path))
    baselines.load(Problem(source=PROBLEM, backward=True).model_dump_json())
    baselines.compile()
    eager, compiled = (outputs_of(step(*baselines.loaded.judged_inputs(0))) for step in baselines.models.values())
    assert list(compiled) == ["output", "the gradient of input 0", "the gradient of a", "the gradient of b"]
    torch.testing.assert_close(compiled, eager)


def _compile_plainly(compile, model, **_):
    assert type(model).__name__ == "Model"
    return compile(model, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    ("source", "told"),
    [
        (kernel("dx, None, db"), "the gradient of a is None, and the reference has one"),
        (kernel("dx, da, db * 1.001"), "the gradient of b[0, "),
        (kernel(backward="g = g.as_strided(g.shape, (16, 1))"), "on a transposed upstream gradient"),
        (kernel("g.copy_(dx) if g.is_contiguous() else dx, da, db"), "it changed the upstream gradient of output["),
    ],
    ids=["missing", "wrong", "strides", "overwrites"],
)
def test_a_faulty_backward_pass_is_rejected_by_the_tensors_name(runner, monkeypatch, source, told):
    fewest_repeats(monkeypatch)
    job = VerifyJob(prepared=runner.prepare(Problem(source=PROBLEM, dsl="cpp", backward=True)), source=source, seed=0)
    verdict = judge(runner.sandbox, job, lambda _: None, (Build(), Values(), Behaviour()))
    assert told in verdict.failure.detail


def test_a_step_names_tied_frozen_and_unused_parameters_as_the_reference_does():
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    model[2].weight, model.spare = model[1].weight, torch.nn.Parameter(torch.ones(1))
    model[1].bias.requires_grad_(False)
    step, x = TrainingStep(model), torch.tensor([[-1.0, 1, -2, 2]])
    request = request_for(step, [x.clone()], "p.py")
    assert (request["wanted"], request["unused"]) == (["input 0", "1.weight", "2.bias"], ["spare"])
    assert outputs_of(step(x, request))["the gradient of input 0"].eq(0).tolist() == [[True, False, True, False]]
    assert x.tolist() == [[0, 1, 0, 2]]
    model[1].bias.requires_grad_()
    with pytest.raises(GradientError, match=r"the reference's 1\.bias is frozen"):
        step(x, request)
    with pytest.raises(GradientError, match="cut off from autograd's graph"):
        TrainingStep(model, lambda x: model(x).detach())(x, request)
    with pytest.raises(InputError, match=r"p\.py has nothing to differentiate"):
        request_for(TrainingStep(model, torch.argmax), [x], "p.py")


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (["aten::add.Tensor"], "free"),
        (["aten::sum.dim_IntList"], "free"),
        (["aten::mul.Tensor"], "forbidden"),
        (["AddmmBackward0", "aten::mul.Scalar"], "free"),
        (["AddmmBackward0", "aten::mm"], "library"),
        (["FusedBackward", "aten::add.Tensor"], "forbidden"),
        (["FusedBackward", "aten::convolution_backward", "aten::sum"], "library"),
    ],
)
def test_a_kernel_is_blamed_for_its_own_backward_pass_and_not_for_autograds(chain, expected):
    assert standing(["autograd::engine::evaluate_function: a node", *chain], ())[0] == expected


def test_a_suite_lists_what_has_nothing_to_differentiate_and_leaves_it_out_of_the_totals(cli):
    Path("suite").mkdir()
    Path("suite/ranks.py").write_text(problem("x: return x.argmax(-1)", "torch.randn(4, 8)"))
    Path("suite/broken.py").write_text(problem("x: return x.nothing", "torch.randn(4, 8)"))
    done = cli("bench", "suite", "--airgap", "--backward", "--dsl", "cpp")
    suite = json.loads(Path("out/bench/suite.json").read_text())
    assert (suite["total"], suite["failed"], suite["left_out"]) == (1, 1, ["ranks"])
    assert "Left out, with nothing to differentiate: ranks." in done.out
