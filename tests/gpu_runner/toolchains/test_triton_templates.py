"""Flash attention and the matmul templates in Triton, run in the emulator."""

from unittest import mock

import pytest
import torch

from agent_runtime.contracts.jobs import DesignRequest, TuneJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.templates import matmul
from gpu_runner.compiler.tuning.space import schedules_for
from gpu_runner.service.tuning import render_candidates
from tests.gpu_runner.toolchains.template_cases import DECODING, PAIRS, PLACES, SDPA, WRITTEN_OUT, heads, qkv
from tests.support.generating import generate, problem
from tests.support.paths import ROOT
from tests.support.sweeps import swept
from tests.support.triton_on_cpu import compiling, emulating, interpreted

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu]
SETS = ("normal", "x100", "NaNs", "infinities")
LIBRARY = "scaled_dot_product_attention"


def some(cases, *usual):
    return [*usual, *swept(*(name for name in cases if name not in usual))]


def for_gpu(source, schedule):
    return generate(source, "triton", schedule)


def steps_of(program):
    """Names each step by its template's class, as `Nest`, or by the operator that PyTorch runs."""
    return [
        step.node.op.split(".")[1] if hasattr(step, "node") else type(step.template or step).__name__
        for step in program.steps
    ]


def checked(source, schedule, sets):
    """Compares the kernel with PyTorch on these input sets, and returns its steps and its text."""
    generated = for_gpu(source, schedule)
    with interpreted(generated) as model:
        generated.check(sets, model)
    return steps_of(generated.program), generated.source


@pytest.mark.parametrize("name", some(WRITTEN_OUT, "a capped window", "einsum with the heads inside"))
def test_written_out_attention_is_one_launch(name):
    assert checked(problem(*WRITTEN_OUT[name]), Schedule(), SETS)[0] == ["FlashAttention"]


@pytest.mark.parametrize("name", some(DECODING, "grouped heads and lengths"))
def test_decoding_splits_the_keys_and_stacks_the_heads_that_share_them(name):
    steps, text = checked(problem(*DECODING[name]), Schedule(), SETS)
    assert steps == ["FlashAttention", "Nest"]
    assert any(f"x {rows} x 16, from flash attention" in text or f": {rows} x 16, from" in text for rows in (3, 12))


@pytest.mark.sweep
def test_a_matmul_between_two_softmaxes_serves_one_attention():
    source = problem("q, k, v: return ((q @ k.mT).softmax(-1) @ v).softmax(-1) @ k[:, :, :16]", qkv(20, 20))
    assert checked(source, Schedule(), ("normal",))[0] == ["FlashAttention", "Nest", "bmm"]


@pytest.mark.sweep
def test_pinned_sizes_keep_grouped_heads_and_their_layout_in_one_launch():
    source = problem(
        "q, k, v: q, k, v = (t.transpose(1, 2) for t in (q, k, v)); "
        "k, v = (t.repeat_interleave(4, 1) for t in (k, v)); "
        f"{PLACES}return ((q @ k.mT / 8).masked_fill(j > i, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)",
        heads("2, 3000, 32, 64", *["2, 3000, 8, 64"] * 2),
    )
    generated = generate(source, "triton", pins=True)
    assert steps_of(generated.program) == ["FlashAttention"] and any(s.pinned for s in generated.program.graph.symbols)
    with interpreted(generated) as model:
        generated.check(("normal",), model, other_batches=False)


def run_with_a_nan_in(masked, spoilt):
    """Returns whether each row of the kernel's result has a NaN, and of eager's, with one in the last key or value."""
    source = problem(f"q, k, v, m: {PLACES}s = q @ k.mT; return ({masked}).softmax(-1) @ v", MASKED_INPUTS)
    generated = for_gpu(source, Schedule(only_tile=2))
    inputs = [tensor.clone() for tensor in generated.reference.inputs]
    inputs[spoilt][0, 0, -1, 0] = torch.nan
    with interpreted(generated) as ours, torch.no_grad():
        return [model(*inputs)[0, 0].isnan().any(1).tolist() for model in (ours, generated.reference.model)]


MASKED_INPUTS = heads(*["1, 1, 192, 16"] * 3) + ", torch.ones(192, 192).triu(1).bool()"
MASKS = {
    "filled": "s.masked_fill(j > i, -torch.inf)",
    "added": "s + torch.where(j > i, -torch.inf, 0).to(s.dtype)",
    "large": "s.masked_fill(j > i, -1e9)",
    "a tensor": "s.masked_fill(m, -torch.inf)",
    "an added tensor": "s + m.to(s.dtype) * -3e4",
}


@pytest.mark.parametrize("name", some(MASKS, "added"))
def test_hidden_blocks_are_skipped_but_a_nan_in_a_key_shows_as_in_eager(name):
    # Only a block that is read can give 0 * NaN, which the gates allow a kernel to leave out.
    ours, eager = run_with_a_nan_in(MASKS[name], 2)
    assert all(eager) and ours == [False] * 128 + [True] * 64
    ours, eager = run_with_a_nan_in(MASKS[name], 1)
    assert ours == eager


@pytest.mark.parametrize(
    "body",
    [
        "p = (q @ k.mT).softmax(-1); return p @ v, p",
        *swept(
            "return (q @ k.mT).softmax(-2) @ v",
            "s = q @ k.mT; return (s + s.mT).softmax(-1) @ v",
            "s = q @ k.mT; return (s / s.sum(-1, keepdim=True)).softmax(-1) @ v",
            "return (q @ k.mT).softmax(-1).square() @ v",
            "return (q @ k.mT).flatten(2).softmax(-1).view(1, 2, 20, 20) @ v",
        ),
    ],
)
def test_what_only_looks_like_attention_is_left_alone(body):
    assert steps_of(for_gpu(problem(f"q, k, v: {body}", qkv(20, 20)), Schedule()).program).count("bmm") == 2


@pytest.mark.parametrize("name", swept(*SDPA))
def test_sdpa_is_the_librarys_call_with_no_copy_unless_ours_is_asked_for(name):
    source = problem(*SDPA[name])
    assert steps_of(for_gpu(source, Schedule()).program) == [LIBRARY]
    assert checked(source, Schedule(sdpa="own"), SETS)[0] == ["FlashAttention"]


def launches_after_timing(own_ms, library_ms):
    """Checks the values with these times measured, and returns whether a later call launches our kernel."""
    generated = for_gpu(problem(*SDPA["a mask, with the heads inside"]), Schedule(sdpa="faster"))
    with emulating(), torch.no_grad():
        module, times = generated.module(), iter([own_ms, library_ms])
        model, driver = module.ModelNew(), type(module.triton.runtime.driver.active)
        with mock.patch.object(driver, "get_benchmarker", lambda _: lambda *_, **__: [next(times)]):
            generated.check(("normal", "x100"), model, other_batches=False)
        with mock.patch.object(module, "_attention0") as kernel:
            model(*generated.reference.inputs)
    return bool(kernel.mock_calls)


def test_the_first_call_keeps_whichever_sdpa_is_faster():
    assert launches_after_timing(1.0, 2.0)
    assert not launches_after_timing(2.0, 1.0)


def checked_with_tma(source):
    with mock.patch.object(matmul, "WORTH_TMA", 1):
        return checked(source, Schedule(products=True), SETS)


@pytest.mark.parametrize("name", some(PAIRS, "two halves of one layer"))
def test_two_matmuls_that_share_an_operand_are_one_launch(name):
    steps, text = checked_with_tma(problem(*PAIRS[name]))
    assert steps == ["MatmulPair"] and text.count("_tiles.load(") == 3


@pytest.mark.parametrize(
    "case", [("sm_90", "wgmma", True), *swept(("sm_80", "mma.sync", False), ("sm_120", "mma.sync", True))], ids=str
)
def test_each_gpu_gets_its_tensor_cores_and_tma_if_it_has_it(case):
    target, instruction, has_tma = case
    with mock.patch.object(matmul, "WORTH_TMA", 1):
        generated = for_gpu(problem(*PAIRS["a gate with biases"]), Schedule(products=True, only_tile=2))
    with compiling(target) as (_, kernels), torch.no_grad():
        generated.model()(*generated.reference.inputs)
    (ptx,) = (kernel.asm["ptx"] for kernel in kernels)
    assert instruction in ptx and ("cp.async.bulk.tensor" in ptx) == has_tma


def test_an_operand_that_tma_cannot_address_is_loaded_plainly():
    with mock.patch.object(matmul, "WORTH_TMA", 1):
        generated = for_gpu(problem(*PAIRS["two halves of one layer"]), Schedule(products=True))
    (x,) = generated.reference.inputs
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    with interpreted(generated) as model, torch.no_grad():
        torch.testing.assert_close(model(shifted), model(x))


@pytest.mark.sweep
def test_a_gpu_that_can_time_them_is_offered_the_librarys_sdpa_and_ours(runner):
    found = runner.inspect(Problem(source=problem(*SDPA["causal and grouped"]), dsl="triton", target="sm_90"))
    present = found.prepared.machine.model_copy(update={"device": "cuda", "emulates": None})
    schedules = schedules_for(DesignRequest(partition=found.partition, machine=present))
    candidates = render_candidates(TuneJob(prepared=found.prepared, graph=found.graph, schedules=schedules))
    assert [(c.schedule.sdpa, "tl.dot" in c.source) for c in candidates] == [("library", False), ("own", True)]


@pytest.mark.parametrize("name", swept("capped_window_attention", "causal_attention", "gated_mlp"))
def test_the_real_sizes_are_one_kernel_that_spills_nothing(cli, name):
    path = ROOT / "benchmarks" / "problems" / "gpu" / f"{name}.py"
    receipt = cli("optimize", path, "--target", "sm_90", "--airgap", "--json").json
    assert (receipt["outcome"], receipt["evidence"]) == ("kernel", "emulated")
    assert len({(launch["kernel"], launch["spilled_bytes"]) for launch in receipt["resources"]}) == 1
    assert receipt["resources"][0]["spilled_bytes"] == 0
    assert [LIBRARY in op["op"] for op in receipt["left_to_pytorch"]] == [True] * (name == "causal_attention")
