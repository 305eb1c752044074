"""The workbench's jobs on a real runner."""

import os
from pathlib import Path

import pytest

from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.workbench import TryJob
from agent_runtime.errors import BudgetError
from gpu_runner.service.workbench.loops import hot_loops, instructions_of
from gpu_runner.service.workbench.warm import Warm, WarmProblems
from gpu_runner.verify import context
from tests.support.generating import problem
from tests.support.searching import RUNNING_MAX, code

TRITON = """import triton
import triton.language as tl


@triton.jit
def doubled(x, out, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, places < n) * 2, places < n)


class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        doubled[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), 256)
        return out
"""


def bench_for(runner, source, **options):
    found = runner.inspect(Problem(source=source, **options))

    def try_out(action, draft, **more):
        return runner.try_out(TryJob(prepared=found.prepared, graph=found.graph, code=draft, action=action, **more))

    return try_out


@pytest.fixture(scope="module")
def try_out(runner):
    return bench_for(runner, RUNNING_MAX, dsl="cpp")


@pytest.mark.parametrize(
    ("action", "draft", "words"),
    [
        ("build", "class ModelNew(", "line 1"),
        ("build", code(start="nought"), "`float best = nought;`"),
        ("check", code(start="0"), "reference"),
        ("check", code().replace(" || value != value", ""), "NaN"),
        ("check", code().replace("return out", "return out + 0"), "aten::add"),
        ("check", code().replace("len(x))", "len(x) + 100)"), "It failed (values)"),
        ("time", code().replace("pass", "import os; os._exit(7)"), "exited with status 7"),
    ],
    ids=["syntax", "compiler", "values", "NaNs", "own work", "bounds", "crash"],
)
def test_a_fault_is_named_and_the_next_draft_is_unharmed(try_out, action, draft, words):
    told = try_out(action, draft)
    assert not told.passed and words in told.text
    assert try_out("build", code()).passed


def test_a_warm_check_asks_nothing_of_the_reference_but_to_load(try_out, monkeypatch):
    assert try_out("check", code()).passed
    asked, ask = [], context.ask_reference
    monkeypatch.setattr(context, "ask_reference", lambda *given, **more: asked.append(given[1]) or ask(*given, **more))
    told = try_out("check", code())
    assert told.passed and "'x100'" in told.text and asked == ["load"]


def test_a_thorough_check_finds_what_only_the_gates_look_for(try_out):
    shared = code().replace("out = torch.empty_like(x)", "out = torch.empty_like(x); torch.rand(1)")
    assert "random generator" in try_out("check all", shared).text
    assert "two threads" in try_out("check all", code()).text


@pytest.mark.parametrize(("rival", "rival_sleeps_ms"), [(None, 6), (code(wait_s=0.02), 20)], ids=["eager", "a draft"])
def test_a_timing_has_its_rival_beside_it_and_counts_their_sleeps(try_out, rival, rival_sleeps_ms):
    told = try_out("time", code(wait_s=0.002), rival=rival)
    assert told.time_ms >= 2 and told.rival_ms >= rival_sleeps_ms and "times the speed" in told.text


@pytest.mark.parametrize(
    "rival", [code().replace("pass", "import os; os._exit(7)"), "class ModelNew("], ids=["crashes", "does not load"]
)
def test_a_rivals_failure_is_not_blamed_on_the_draft(try_out, rival):
    assert try_out("time", code(), rival=rival).rival_failed


def test_the_build_caches_are_emptied_when_they_grow_too_large(runner, monkeypatch):
    monkeypatch.setattr("gpu_runner.service.workbench.warm.MOST_BUILD_BYTES", 100_000)
    problems = WarmProblems(runner.sandbox)

    def build(name, size_bytes):
        warm = problems.of(Problem(source=name))
        (file := Path(warm.builds.name, "kernel.so")).write_bytes(os.urandom(size_bytes))
        warm.trim_builds()
        return file

    files = [build("a", 60_000), build("b", 60_000), build("c", 200_000)]
    assert [(file.exists(), file.parent.exists()) for file in files] == [(False, True), (True, True), (False, True)]
    problems.close()


@pytest.mark.needs("objdump")
def test_the_profile_shows_the_loop_that_takes_the_time(try_out):
    wasteful = code().replace("float best =", "for (volatile int k = 0; k < 300000; k = k + 1);\n float best =")
    told = try_out("assembly", wasteful)
    assert told.passed and "samples: your C++" in told.text and "in running_max" in told.text and "<- " in told.text


def test_a_job_ends_when_its_time_is_up(try_out):
    with pytest.raises(BudgetError):
        try_out("check", code(wait_s=30), time_limit_s=0.3)


@pytest.mark.no_gpu
@pytest.mark.needs("triton")
def test_with_no_gpu_it_gives_resources_and_a_scorecard_and_no_time(runner):
    try_out = bench_for(runner, problem("x: return x * 2", "torch.randn(8, 100)"), dsl="triton")
    assert "doubled: grid 4, 128 threads a block" in try_out("assembly", TRITON).text
    scored = try_out("time", TRITON)
    assert scored.passed and scored.time_ms is None and "6.4 kB" in scored.text and scored.charge > 0
    assert [try_out("check", TRITON.replace("* 2", factor)).passed for factor in ("* 2", "* 3")] == [True, False]


def test_results_too_large_to_keep_are_made_again_and_none_is_lost():
    import torch

    made = []

    def make():
        for k in range(3):
            made.append(k)
            yield k, torch.zeros(100)

    for room_bytes, expected in ((1200, [0, 1, 2]), (500, [0, 1, 2] * 2)):
        made.clear()
        warm = Warm(None, room_bytes)
        assert [[k for k, _ in warm.kept("cases", make)] for _ in range(2)] == [[0, 1, 2]] * 2
        assert made == expected


@pytest.mark.parametrize(("back", "vector"), [("jne  14 <f+0x4>", "vaddps %ymm0"), ("b.ne\t14 <f+0x4>", "fadd v0.4s")])
def test_samples_go_to_the_innermost_loop(back, vector):
    lines = ["setup", vector, back, "outer", back.replace("14", "10"), "ret"]
    listing = "\n".join(["0000000000000010 <f>:", *(f"  {16 + 4 * k:x}:\t{line}" for k, line in enumerate(lines))])
    inner, outer = hot_loops(list(instructions_of(listing, {0x14: 70, 0x18: 10, 0x1C: 19, 0x24: 1})), 100)
    assert inner.startswith("80% in f, at 14: 2 instructions, 1 on vector registers") and "<- 70%" in inner
    assert outer.startswith("19% in f, at 10: 3 instructions")


def test_an_llm_is_told_the_strides_that_an_output_must_have(runner):
    prepared = runner.prepare(Problem(source=problem("x: return x + 1, x.t() + 1", "torch.randn(4, 6)")))
    assert prepared.strided_outputs == ("float32[6, 4] with strides (1, 6)",)
