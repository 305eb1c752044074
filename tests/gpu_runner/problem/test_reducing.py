"""With no GPU, a large problem takes no memory at its real shapes, and is checked with every size reduced."""

from unittest import mock

import psutil
import pytest
import torch

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.compiler import compile_graph
from gpu_runner.problem.hollow import Hollow
from gpu_runner.problem.loading import load_problem
from gpu_runner.problem.reducing import Reducer
from gpu_runner.problem.sizing import measure
from gpu_runner.problem.source import embeddable
from gpu_runner.verify.reference.budget import needed_bytes
from tests.support.generating import generate, problem
from tests.support.paths import ROOT
from tests.support.sweeps import swept
from tests.support.written import cause

GPU = ROOT / "benchmarks" / "problems" / "gpu"
GATED = problem("x: a, b = x.chunk(2, -1); return (a * b.sigmoid()).sum(0)", "torch.randn(3000, 2 * 200_100)")
FROM_GLOBALS = "WIDTH = 30_000_000\n" + problem(
    "x: return x * self.w", "torch.randn(4, WIDTH)", "self.w = nn.Parameter(torch.ones(WIDTH))"
)
BANDED = problem(
    "x: at = torch.arange(x.shape[1], device=x.device); return x * (at < 300_000)", "torch.randn(64, 2**21)"
)
BY_HAND = """import torch, triton, triton.language as tl
@triton.jit
def band(x, out, width):
    at = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)
    place = tl.program_id(1).to(tl.int64) * width + at
    tl.store(out + place, tl.load(x + place, at < width) * (at < 300_000).to(tl.float32), at < width)
class ModelNew(torch.nn.Module):
    def forward(self, x):
        band[triton.cdiv(x.shape[1], 4096), len(x)](x, out := torch.empty_like(x), x.shape[1])
        return out
"""


def emulated(test):
    return pytest.mark.toolchains(pytest.mark.needs("triton")(pytest.mark.no_gpu(test)))


def reducer(name, folder):
    return Reducer(Problem(source=(GPU / f"{name}.py").read_text()), str(folder))


@torch.no_grad()
def test_a_hollow_run_has_the_real_shapes_and_takes_no_memory(tmp_path):
    source = (GPU / "rope_cache_update.py").read_text().replace("2048", "2**18")
    before = psutil.Process().memory_info().rss
    with Hollow():
        loaded = load_problem(Problem(source=source), "cpu", str(tmp_path))
        inputs = loaded.inputs(0)
        assert loaded.model()(*inputs).shape == (32, 32, 1, 128)
    assert type(inputs[5]) is torch.Tensor and inputs[5].nbytes == 2**34 and inputs[3].any()
    assert psutil.Process().memory_info().rss < before + 300e6


def test_heads_keep_their_groups_and_their_size(tmp_path):
    small, *_, own = reducer("causal_attention", tmp_path).forms()
    assert own.growth(small) > 10 * own.size_bytes / small.size_bytes  # Its work is quadratic, and its tensors are not.
    q, k, _ = small.shapes
    assert (q[1], q[3]) == (4 * k[1], 128) and 1 < k[1] < 8 and 128 < k[2] < 4096


def test_a_width_shrinks_with_the_heads_that_it_is_split_into(tmp_path):
    body = "x, heads: y = x.view(len(x), heads, -1); return (y * y.shape[-1] ** -0.5).softmax(-1)"
    found = Reducer(Problem(source=problem(body, "torch.randn(512, 96 * 4000), 4000")), str(tmp_path))
    x, heads = load_problem(Problem(source=found.forms()[0].source), "cpu", str(tmp_path)).inputs(0)
    assert heads < 4000 and x.shape[1] == 96 * heads


def test_weights_shrink_and_indices_stay_in_range(tmp_path):
    assert max(map(max, reducer("gated_mlp", tmp_path).forms()[0].weights)) < 1000
    source = problem("x, y: return x.gather(1, y)", "torch.randn(900, 500_257), torch.randint(500_000, (900, 999))")
    form = Reducer(Problem(source=source), str(tmp_path)).forms()[0]
    x, y = load_problem(Problem(source=form.source), "cpu", str(tmp_path)).inputs(0)
    assert x.shape[1] % 1024 == 500_257 % 1024 and 0.9 * x.shape[1] < y.max() < x.shape[1] < 100_000


def test_rows_become_few_before_the_axis_that_is_reduced_becomes_short(tmp_path):
    inputs = "torch.randn(4, 2047, 32000), torch.randint(32000, (4, 2048))"
    source = problem("x, y: return F.cross_entropy(x.flatten(0, 1), y[:, 1:].flatten())", inputs)
    (_, rows, width), (_, tokens) = Reducer(Problem(source=source), str(tmp_path)).forms()[0].shapes
    assert tokens == rows + 1 <= 16 and width > 2048


def test_a_long_form_passes_the_window(tmp_path):
    found = reducer("capped_window_attention", tmp_path)
    steps = [step for steps in found.longer(found.forms()[0].sizes, 10**8) for step in steps if step.passes]
    assert [(step.passes, step.form.shapes[0][2]) for step in steps] == [(1024, 1280)]


@pytest.mark.parametrize("name", ["cross_entropy", "capped_window_attention"])
def test_an_h100_has_room_to_check_the_largest(name, tmp_path):
    given = Problem(source=(GPU / f"{name}.py").read_text())
    footprint = measure(given, str(tmp_path))
    assert footprint.peak_bytes < needed_bytes(given, footprint, str(tmp_path)) < 6 * footprint.size_bytes + 4e9


@torch.no_grad()
def test_a_pinned_size_may_be_smaller_only_in_an_emulator(monkeypatch):
    generated = generate(GATED, pins=True)
    (width,) = [symbol for symbol in generated.program.graph.symbols if symbol.pinned]
    assert (width.name, width.example) == ("x_dim1_over_2", 200_100)
    generated.check(["normal"])
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    generated.source = generated.source.replace("tensor.is_cpu", "True")
    model = generated.model()
    with mock.patch.object(torch.Tensor, "is_cpu", False, create=True):
        assert model(torch.ones(2, 2 * 200_100)).shape == (200_100,)
        with pytest.raises(RuntimeError, match="falling back is off"):
            model(*generated.reference.inputs)


def verdict_on(runner, source, kernel=None):
    if kernel:
        return runner.verify(VerifyJob(prepared=runner.prepare(Problem(source=source, target="sm_90")), source=kernel))
    found = runner.inspect(Problem(source=source, target="sm_90"))
    kernel = compile_graph(found.graph, "triton", None, embeddable(source)).source
    return runner.verify(VerifyJob(prepared=found.prepared, source=kernel, strict=True))


@emulated
@pytest.mark.sweep
def test_a_fault_beyond_a_constant_in_the_code_is_found(runner):
    assert cause(verdict_on(runner, BANDED, BY_HAND.replace("< 300_000", "<= 300_000"))).startswith("largest shapes")


@emulated
@pytest.mark.sweep
def test_offsets_beyond_32_bits_pass_only_if_the_code_computes_them_in_64(runner):
    source = BANDED.replace("(64, ", "(1100, ")
    verdict = verdict_on(runner, source, BY_HAND)
    assert verdict.evidence == "emulated" and "pass 32 bits" in str(verdict.gates)
    verdict = verdict_on(runner, source, BY_HAND.replace("(1).to(tl.int64)", "(1)"))
    assert verdict.evidence == "compiled" and "band multiplies in 32 bits" in verdict.undecided


@emulated
@pytest.mark.sweep
def test_weights_that_are_sized_by_a_global_shrink_too(runner):
    verdict = verdict_on(runner, FROM_GLOBALS)
    assert (verdict.failure, verdict.evidence) == (None, "emulated") and "reduced too: WIDTH" in str(verdict.gates)


@emulated
@pytest.mark.parametrize("name", swept(*sorted(path.stem for path in GPU.glob("*.py"))))
def test_a_gpu_problem_is_emulated_in_little_memory(cli, monkeypatch, name):
    monkeypatch.setenv("FUSEWRIGHT_MEMORY", "2GB")
    receipt = cli("optimize", GPU / f"{name}.py", "--target", "sm_90", "--airgap", "--json").json
    assert (receipt["outcome"], receipt["evidence"]) == ("kernel", "emulated")
