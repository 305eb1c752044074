"""The template kernels for matmuls and convolutions on a CPU, and the algebra that shrinks them."""

import pytest
import torch

from agent_runtime.contracts.jobs import Candidate, DesignRequest, TuneJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Partition, Schedule
from gpu_runner.compiler.passes.algebra import simplified
from gpu_runner.compiler.tuning.space import schedules_for
from gpu_runner.service.tuning import builders_for, render_candidates
from gpu_runner.verify.tolerance import compare
from tests.support.generating import generate, problem

OWN = Schedule(products=True, winograd=True)
SETS = ("own inputs", "normal", "+100", "edges", "NaNs", "infinities")


def layers(*made):
    """One problem of several layers, so that they share a build. Each is its constructor and its input's shape."""
    init = f"self.layers = nn.ModuleList([{', '.join(f'nn.{layer}' for layer, *_ in made)}])"
    names = [f"x{k}" for k in range(len(made))]
    results = [(rest[0] if rest else "{}").format(f"self.layers[{k}](x{k})") for k, (_, _, *rest) in enumerate(made)]
    inputs = ", ".join(f"torch.randn{shape}" for _, shape, *_ in made)
    return problem(f"{', '.join(names)}: return {', '.join(results)}", inputs, init)


TEMPLATES = {
    "convolutions": layers(
        ("Conv2d(5, 7, 3, padding=1)", (2, 5, 19, 21), "{}.tanh()"),
        ("Conv2d(6, 38, (5, 2), padding=(3, 0), groups=2)", (2, 6, 13, 9)),
        ("Conv2d(3, 4, 3, stride=(2, 3), padding=2, dilation=(1, 2))", (2, 3, 11, 70)),
        ("Conv1d(4, 5, 4, stride=2, bias=False)", (2, 4, 901)),
        ("Conv3d(3, 5, (2, 4, 3), padding=1)", (2, 3, 4, 14, 10)),
        ("Conv2d(12, 9, 3, stride=(1, 2), padding=1)", (2, 12, 40, 35)),
        ("Conv3d(9, 3, 1)", (2, 9, 3, 5, 7), "{} * 2"),
    ),
    "transposed convolutions": layers(
        ("ConvTranspose2d(7, 5, 3)", (2, 7, 17, 9)),
        ("ConvTranspose2d(8, 6, 4, stride=2, padding=1, output_padding=1)", (2, 8, 19, 203), "{}.sigmoid()"),
        ("ConvTranspose2d(4, 6, (3, 2), stride=(5, 3), dilation=2, groups=2)", (2, 4, 5, 6)),
        ("ConvTranspose1d(3, 4, 3, stride=2, padding=1, dilation=2)", (2, 3, 33)),
        ("ConvTranspose3d(5, 3, 3, stride=2, padding=1)", (2, 5, 3, 4, 1)),
    ),
    "matmuls": problem(
        "a, b, v, h: return F.gelu(self.l(a)), self.l(a[:, 0]), b.mT @ b, b @ v, (h @ h.mT).float(), "
        "b[..., ::2] @ b[:, :9]",
        "torch.randn(3, 90, 300), torch.randn(3, 19, 18), torch.randn(3, 18, 1), torch.randn(3, 21, 40).bfloat16()",
        "self.l = nn.Linear(300, 331)",
    ),
    "attention": problem(
        "q, k, v, mask: return (q @ k.mT / 3).masked_fill(mask, -torch.inf).softmax(-1) @ v + 1",
        "torch.randn(2, 3, 37, 10), torch.randn(2, 3, 301, 10), torch.randn(2, 3, 301, 29), "
        "torch.ones(37, 301).triu(9).bool()",
    ),
}
ALGEBRA = layers(
    ("Linear(20, 33)", (3, 20), "({} * 1.5 - self.layers[0].bias).sum(1)"),
    ("Linear(20, 33)", (3, 17, 20), "(2 - {}).mean(2)"),
    ("Conv2d(3, 5, 3, stride=2, padding=2)", (3, 3, 15, 18), "F.adaptive_avg_pool2d({}, 1)"),
    ("Conv2d(3, 5, 3)", (3, 3, 9, 20), "({} / 3).mean(1)"),
    ("ConvTranspose3d(3, 4, 3, stride=2, padding=1)", (3, 3, 6, 4, 9), "{}.mean(2, keepdim=True)"),
    ("Conv2d(3, 5, 3, padding=1)", (3, 3, 13, 70), "F.avg_pool2d({}, 4)"),
)


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_left_to_the_library(name):
    generated = generate(TEMPLATES[name], schedule=OWN)
    assert generated.program.partition().delegated == ()
    assert name != "attention" or len(generated.program.steps) == 1
    generated.check(SETS)


@pytest.mark.parametrize("products", [False, True])
def test_a_sum_is_taken_before_what_feeds_it(products):
    generated = generate(ALGEBRA, schedule=Schedule(algebra=True, products=products))
    assert [rewrite.rpartition(" ")[2] for rewrite in generated.program.rewrites].count("product") == 2
    given = {buffer.shape for buffer in generated.program.inputs}  # The correction for infinities copies an image.
    assert all(b.example_bytes < 15_000 or b.shape in given for step in generated.program.steps for b in step.writes)
    generated.check(SETS)


@pytest.mark.parametrize(
    "body", ["y.relu().sum(1)", "(y * y).sum(1)", "y.sum(1), y", "(y * x).sum(1)", "(1 / y).sum(1)"]
)
def test_no_sum_passes_what_is_not_linear_or_is_needed_whole(body):
    graph = generate(
        problem(f"x: y = self.l(x); return {body}", "torch.randn(3, 8)", "self.l = nn.Linear(8, 8)")
    ).program.graph
    assert simplified(graph) == (graph, ())


def test_the_receipt_names_the_algebra(cli, tmp_path):
    body = "x: time.sleep(0.005); return self.l(x).sum(1)"
    (tmp_path / "p.py").write_text(
        problem(body, "torch.randn(256, 512)", "self.l = nn.Linear(512, 512)") + "import time"
    )
    receipt = cli("optimize", "p.py", "--dsl", "cpp", "--airgap", "--json").json
    assert (receipt["outcome"], receipt["rewrites"]) == ("kernel", ["a sum (line 12) is taken before the product"])


@torch.no_grad()
def test_a_row_that_a_relu_nearly_empties_admits_pytorchs_other_convolution():
    source = problem(
        "x: return (self.c(x) - 1.2 * torch.arange(32.0).view(32, 1, 1) / 16).relu()",
        "torch.randn(4, 64, 56, 56)",
        "self.c = nn.Conv2d(64, 32, 3)",
    )
    reference = generate(source).reference
    for seed in range(3):
        case = reference.case("normal", seed, {})
        reference.model.load_state_dict(case["state"])
        other = reference.model(case["inputs"][0].contiguous(memory_format=torch.channels_last)).contiguous()
        assert compare(other, case["expected"][0], stress=False).mismatch is None
        assert compare(other + 1e-4 * (other > 0), case["expected"][0], stress=False).mismatch


@pytest.mark.parametrize(
    ("body", "inputs", "layer"),
    [
        ("(self.m(x) / y).sum(1)", "torch.randn(9, 6), torch.tensor(3.0, dtype=torch.float64)", "nn.Linear(6, 20)"),
        ("y * 2, self.m(x).mean(0)", "torch.randn(0, 6), torch.randn(3)", "nn.Linear(6, 20)"),
        (
            "(self.m(x) * y).mean((2, 3))",
            "torch.randn(2, 3, 9, 9).bfloat16(), torch.randn(4, 1, 1)",
            "nn.Conv2d(3, 4, 3).bfloat16()",
        ),
    ],
)
def test_algebra_leaves_other_types_and_empty_tensors_alone(body, inputs, layer):
    made = generate(problem(f"x, y: return {body}", inputs, f"self.m = {layer}"), schedule=Schedule(algebra=True))
    assert not made.program.rewrites


def test_one_row_against_large_weights_is_benchmarked_against_the_library(runner):
    """Its time is all in reading the weights, which the library must read as well."""
    source = problem("x: return self.a(x).sigmoid() * x", "torch.randn(1, 2048)", "self.a = nn.Linear(2048, 2048)")
    found = runner.inspect(Problem(source=source, dsl="cpp"))
    schedules = schedules_for(DesignRequest(partition=found.partition, machine=found.prepared.machine))
    candidates = render_candidates(TuneJob(prepared=found.prepared, graph=found.graph, schedules=schedules))
    assert {candidate.schedule.products for candidate in candidates} == {True, False}


def test_large_inputs_get_fewer_builders():
    candidates = [Candidate(source="", schedule=Schedule(), partition=Partition(regions=(), delegated=()))] * 20
    large = [torch.empty(3 * 10**9, dtype=torch.uint8, device="meta")]
    cases = ([torch.empty(9)], 10**11), (large, 10**11), (large, 10**9)
    assert [builders_for(candidates, *case) for case in cases] == [8, 2, 1]
