"""Triton without a GPU, from the generator and by hand. CI runs this on the oldest Triton and the newest."""

import re

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler import compile_graph
from gpu_runner.problem.reducing import smaller
from gpu_runner.problem.source import embeddable
from tests.gpu_runner.compiler.test_operators import CASES
from tests.support.generating import problem
from tests.support.paths import ROOT
from tests.support.sweeps import swept
from tests.support.written import cause, text, verdict_on

pytestmark = [pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu]
SUITE = ROOT / "benchmarks" / "problems"
LARGE = {"rows": 3000, "width": 9001}
REVERSED_TWICE = """    for _ in range(2):
        tl.store(out + start + columns, e, columns < width)
        e = tl.load(out + start + width - 1 - columns, columns < width, other=0.0)
"""
RIGHT = {
    "barriers": (
        "    e = tl.exp(v - tl.max(v, 0))\n",
        "    e = tl.exp(v - tl.max(v, 0))\n" + REVERSED_TWICE.replace("        e =", "        tl.debug_barrier(); e ="),
    ),
    "casts of numbers": (
        "    columns = ",
        "    for k in range(width - 1, width): start += k.to(tl.int64) * 0\n    columns = ",
    ),
    "a device by its number": ("empty_like(x)", 'empty_like(x, device=f"cuda:{torch.cuda.current_device()}")'),
    "a kernel that was warmed up": (
        "softmax[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))",
        "k = softmax.warmup(x, out, width, BLOCK=1024, grid=(1,)); k._init_handles(); assert k.n_regs\n"
        "        k[rows, 1, 1](x, out, width, 1024)",
    ),
}
WRONG = {
    "a bad mask": ("softmax", (", columns < width, other", ", columns <= width, other"), {}, "values: .*outside every"),
    "an overrun": ("softmax", (", mask=columns < width", ""), {}, "values: .*lane.* of a store"),
    "padding that counts": ("softmax", ('float("-inf")', "0.0"), {}, "values: .*output"),
    "the same, too large to emulate whole": ("softmax", ('float("-inf")', "0.0"), LARGE, "values: .*output"),
    "a row longer than its block": ("softmax", ("triton.next_power_of_2(width)", "1024"), LARGE, "values: .*output"),
    "no barrier between a store and a load": (
        "softmax",
        ("    e = tl.exp(v - tl.max(v, 0))\n", "    e = tl.exp(v - tl.max(v, 0))\n" + REVERSED_TWICE),
        {},
        "values: .*no tl.debug_barrier",
    ),
    "a race beside an atomic": (
        "softmax",
        ("    columns = ", "    tl.atomic_add(out, 0.0)\n    tl.store(out + 1, start.to(tl.float32))\n    columns = "),
        {},
        "values: .*they race",
    ),
    "a count of processors that the target exceeds": (
        "softmax",
        ("[(rows,)]", "[(max(rows, torch.cuda.get_device_properties(0).multi_processor_count),)]"),
        {},
        "values: .*outside every",
    ),
    "no loop for a device with few processors": (
        "softmax",
        ("[(rows,)]", "[(min(rows, torch.cuda.get_device_properties(0).multi_processor_count),)]"),
        {},
        "processors: ",
    ),
    "one config that stops short at the real shapes": (
        "matmul",
        ('triton.cdiv(m, tile["SIDE"])', 'min(triton.cdiv(m, tile["SIDE"]), 100)'),
        {"m": 5000, "k": 32, "n": 64},
        "largest shapes: .*nan",
    ),
    "a removed function": ("softmax", ("tl.exp(", "tl.no_such("), {}, "compile: .*no_such.* in `e = "),
    "TF32 by default": ("matmul", (', input_precision="ieee"', ""), {}, "values: .*output"),
    "a fault in one config": ("matmul", ("range(0, k, DEPTH)", "range(0, k, 16)"), {}, "values: .*output"),
    "no config that fits": (
        "matmul",
        ("16})", "16}, num_warps=64)", "32})", "32}, num_warps=64)"),
        {},
        "compile: .*no config .* fits: .*SIDE=32.* 2,048 threads",
    ),
    "atomics that tuning repeats": (
        "softmax",
        (
            *("@triton.jit", "@triton.autotune([triton.Config({}, w) for w in (2, 4)], key=[])\n@triton.jit"),
            *("tl.store", "tl.atomic_add", "empty_like", "zeros_like"),
        ),
        {},
        r"values: .*adds to out with atomics.* first call .* reset_to_zero=\['out'\]",
    ),
    "what only the compiler refuses": (
        "softmax",
        ("tl.exp(", "tl.exp(1 if width > 5 else v) * tl.exp("),
        {},
        "compile: ",
    ),
}
PRODUCTS = {
    "a bias and tails": (
        "x: return F.gelu(self.l(x)) + x[..., :1]",
        "torch.randn(3, 23, 37)",
        "self.l = nn.Linear(37, 70)",
    ),
    "batches in bfloat16": (
        "left, right, total: return torch.baddbmm(total, left, right.mT, alpha=0.5, beta=2).tanh()",
        "*(torch.randn(s).bfloat16() for s in ((3, 20, 40), (3, 9, 40), (9,)))",
    ),
    "two of them, and one row": (
        "x, a, b: return (x @ a).sigmoid() * (x @ b)",
        "torch.randn(1, 20), *torch.randn(2, 20, 33)",
    ),
}


def generated(runner, source, schedule, target="sm_90"):
    found = runner.inspect(Problem(source=source, dsl="triton", target=target))
    kernel = compile_graph(found.graph, "triton", schedule, embeddable(found.prepared.problem.source)).source
    return VerifyJob(prepared=found.prepared, source=kernel, other_batches=found.graph.other_batches())


@pytest.mark.parametrize(("name", "target", "configs"), [("softmax", "gfx942", 1), ("matmul", "sm_80", 2)])
def test_every_config_is_compiled_and_nothing_is_timed(runner, name, target, configs):
    verdict = verdict_on(runner, f"{name}.triton", target=target, timing=True)
    assert (verdict.failure, verdict.accepted, verdict.evidence, verdict.timing) == (None, True, "emulated", None)
    assert len(verdict.resources) == configs
    assert all(r.registers and r.shared_bytes and r.threads and r.spilled_bytes is not None for r in verdict.resources)


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_is_rejected(runner, fault):
    name, edit, sizes, says = WRONG[fault]
    assert re.search(says, cause(verdict_on(runner, f"{name}.triton", edit, **sizes)), re.DOTALL)


def test_a_config_that_does_not_fit_is_noted_and_never_run(runner):
    too_deep = ('"DEPTH": 32})', '"DEPTH": 128}, num_stages=6)')
    wrong_there = ("tl.maximum(total, 0)", "tl.maximum(total, DEPTH // 128)")
    verdict = verdict_on(runner, "matmul.triton", (*too_deep, *wrong_there), "sm_86", dtype="float16", k=80, n=64)
    assert (verdict.failure, verdict.accepted, len(verdict.resources)) == (None, True, 1)
    assert re.search("skips .*SIDE=64.* bytes of shared memory, and sm_86 allows 101,376", *verdict.gates[0].notes)


@pytest.mark.parametrize("habit", RIGHT)
def test_what_people_really_write_is_accepted(runner, habit):
    verdict = verdict_on(runner, "softmax.triton", RIGHT[habit])
    assert (verdict.failure, verdict.undecided) == (None, None)


def test_bfloat16_is_ranked_and_scanned_as_numbers(runner):
    source = problem("x: return x.argmax(1), x.sign().cumsum(1)", "torch.randn(3, 32).bfloat16()")
    kernel = """import torch, triton, triton.language as tl
@triton.jit
def k(x, best, sums):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    v = tl.load(x + at)
    tl.store(best + tl.program_id(0), tl.argmax(v, 0))
    tl.store(sums + at, tl.cumsum(((v > 0).to(tl.float32) - (v < 0).to(tl.float32)).to(tl.bfloat16), 0))
class ModelNew(torch.nn.Module):
    def forward(self, x):
        k[(3,)](x, best := x.new_empty(3, dtype=torch.int64), sums := torch.empty_like(x))
        return best, sums
"""
    verdict = runner.verify(VerifyJob(prepared=runner.prepare(Problem(source=source)), source=kernel))
    assert (verdict.failure, verdict.evidence) == (None, "emulated")


def test_a_grid_whose_cap_was_never_reached_is_undecided(runner):
    verdict = verdict_on(runner, "softmax.triton", ("[(rows,)]", "[(min(rows, 2000),)]"), **LARGE)
    assert not verdict.accepted and "stops growing at 2,000" in verdict.undecided


def test_amds_blocks_have_half_the_warps(runner):
    assert "2,048 threads" in cause(
        verdict_on(runner, "softmax.triton", ("(width))", "(width), num_warps=32)"), "MI300X")
    )


def test_spills_are_reported(runner):
    verdict = verdict_on(runner, "softmax.triton", ("(width))", "(width), num_warps=1, maxnreg=24)"))
    assert verdict.accepted and verdict.resources[0].spilled_bytes and "in memory" in verdict.gates[0].notes[0]


def test_a_large_problem_is_compiled_whole_and_emulated_with_its_rows_whole(runner):
    verdict = verdict_on(runner, "softmax.triton", **LARGE)
    details = {gate.gate: gate.detail for gate in verdict.gates}
    assert verdict.accepted and verdict.reduced and verdict.resources[0].grid == (3000,)
    assert re.fullmatch(r"reduced to \[\d\d?, 9001\]", details["shapes"])


def test_a_kernel_for_fixed_sizes_is_not_blamed_for_failing_at_others(runner):
    fixed = ("rows, width = x.shape", "rows, width = 100, 4001")
    assert verdict_on(runner, "softmax.triton", fixed, rows=100, width=4001).accepted
    verdict = verdict_on(runner, "softmax.triton", (fixed[0], "rows, width = 3000, 9001"), **LARGE)
    assert (verdict.accepted, verdict.failure, verdict.evidence) == (False, None, "compiled")


def test_a_fault_that_only_the_real_shapes_have_is_found(runner):
    edit = ("[(rows,)]", "[(min(rows, 90),)]")
    assert cause(verdict_on(runner, "softmax.triton", edit, rows=100, width=4001)).startswith("largest shapes")


def test_a_smaller_size_keeps_the_tail():
    for size in range(4, 5000):
        block = 1 << size.bit_length() - 3
        assert smaller(size) < size and (smaller(size) % block == size % block or smaller(size) == size // 2)
    assert [smaller(size) for size in (4096, 3072, 50257, 1000)] == [2048, 1536, 17489, 488]


def test_importing_triton_does_not_make_a_kernel_triton(runner):
    source = "import torch, triton\nclass ModelNew(torch.nn.Module):\n    def forward(self, x): return x.clone()"
    prepared = runner.prepare(Problem(source=problem("x: return x * 1", "torch.randn(3)"), dsl="cpp"))
    for kernel in (source, source.replace(", triton", "  # __aicore__")):
        assert runner.verify(VerifyJob(prepared=prepared, source=kernel, timing=False)).evidence == "measured"


def test_triton_under_another_name_is_never_timed(runner):
    edit = (
        "import triton\nimport triton.language as tl",
        "tl = (triton := __import__('triton')).language",
        "x.is_cuda",
        "1",
    )
    prepared = runner.prepare(Problem(source=text("softmax.problem"), dsl="cpp"))
    verdict = runner.verify(VerifyJob(prepared=prepared, source=text("softmax.triton", edit)))
    assert (verdict.accepted, verdict.timing, verdict.evidence) == (False, None, "unchecked")


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_matmul_is_fused_with_what_follows_it(runner, name):
    job = generated(runner, problem(*PRODUCTS[name]), Schedule(products=True))
    verdict = runner.verify(job)
    assert (verdict.failure, verdict.evidence, verdict.left_to_pytorch) == (None, "emulated", ())
    assert job.source.count("tl.dot(") == 1 + name.startswith("two")


@pytest.mark.parametrize(
    "name", ["other scans", "narrow integers", *swept("large windows", "uneven windows", "padded lines", "rounding")]
)
def test_scans_windows_and_integers_are_rendered_too(runner, name):
    source = problem(*CASES[name]).replace("(3, 10, ", "(1, 2, ")
    verdict = runner.verify(generated(runner, source, Schedule()))
    assert (verdict.failure, verdict.evidence, verdict.left_to_pytorch) == (None, "emulated", ())


def test_optimize_writes_a_kernel_for_the_gpu_and_verify_reads_its_receipt(cli, tmp_path):
    (tmp_path / "p.py").write_text(
        problem("x: return (x + torch.arange(700, device='cuda')).softmax(1)", "torch.randn(9, 700)")
    )
    receipt = cli("optimize", "p.py", "--target", "gfx942", "--out", "o", "--airgap", "--json").json
    assert [receipt[k] for k in ("outcome", "evidence", "dsl", "timing")] == ["kernel", "emulated", "triton", None]
    kernel = (tmp_path / "o/kernel.py").read_text()
    assert "@triton.autotune" in kernel and "on cuda" in kernel and "cpu" not in kernel
    assert len(receipt["resources"]) > 1
    done = cli("verify", "p.py", "o/kernel.py", "--against", "o/receipt.json")
    assert done.code == 0 and "compiled for gfx942" in done.out


def test_a_kernel_too_large_to_emulate_is_handed_over_unverified(cli, tmp_path):
    (tmp_path / "p.py").write_text(problem("x: return x.relu() * 2", "torch.ones(1, int(1.3e7))"))
    done = cli("optimize", "p.py", "--dsl", "triton", "--out", "o", "--airgap", "--json")
    assert (done.code, done.json["outcome"], done.json["evidence"]) == (3, "unverified", "compiled")
    assert "@hint" in done.json["summary"] and "triton.jit" in (tmp_path / "o/kernel.py").read_text()


def test_a_hint_lets_a_large_size_be_reduced(runner):
    source = problem("x: return x.relu() * 2", "torch.randn(1, n)") + "n = 2**24  # @hint: n in range(1000, 2**24)\n"
    assert runner.verify(generated(runner, source, Schedule(tile=4096))).evidence == "emulated"


@pytest.mark.parametrize(
    "case",
    [
        ("cross_entropy", "sm_90"),
        ("rmsnorm_bf16", "gfx942"),
        *swept(("column_moments", "gfx942"), ("masked_cumsum", "sm_80")),
    ],
    ids="-".join,
)
def test_part_of_the_suite_is_emulated_and_spills_nothing(cli, case):
    name, target = case
    """`make bench-emulated VALUES=1` has all of it, on each target."""
    receipt = cli("optimize", SUITE / "fused" / f"{name}.py", "--target", target, "--airgap", "--json").json
    assert (receipt["outcome"], receipt["evidence"]) == ("kernel", "emulated")
    assert {launch["spilled_bytes"] for launch in receipt["resources"]} == {0}


def test_a_sum_is_taken_before_its_matmul_for_a_gpu_too(cli, tmp_path):
    source = problem("x: return self.fc(x).sum(1)", "torch.randn(40, 130)", "self.fc = nn.Linear(130, 120)")
    (tmp_path / "p.py").write_text(source)
    receipt = cli("optimize", "p.py", "--target", "sm_90", "--airgap", "--json").json
    assert (receipt["outcome"], receipt["evidence"]) == ("kernel", "emulated")
    assert "is taken before" in receipt["rewrites"][0]


def test_an_unknown_target_is_refused_with_the_known_ones(cli, tmp_path):
    (tmp_path / "p.py").write_text(text("softmax.problem"))
    done = cli("optimize", "p.py", "--dsl", "triton", "--target", "sm_35", "--airgap")
    assert done.code == 3 and "sm_90, sm_80" in done.err
