"""What the prompts say of the graph, the machine, the times and a rejection."""

import json
import re

import pytest
import torch

from agent_runtime.contracts.problem import Inspection
from agent_runtime.contracts.search import LlmAttempt
from agent_runtime.contracts.tasks import Situation
from agent_runtime.contracts.verdict import Breakdown, GateResult, TimeShare
from agent_runtime.core.loop.listing import abridged, listing
from agent_runtime.core.loop.repeats import folded
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from tests.support.paths import STORED
from tests.support.timings import BUSY, timing

pytestmark = pytest.mark.needs("jinja2")
EVENTS = map(json.loads, (STORED / "v1/run/trace.jsonl").read_text().splitlines())
INSPECTION = Inspection.model_validate(next(e["payload"]["inspection"] for e in EVENTS if "inspection" in e["payload"]))


def rendered(template, earlier=None, **known):
    from agent_runtime.core.loop.prompting import render

    situation = Situation(**{"inspection": INSPECTION, "generator_said": "", "generated": "code"} | known)
    return " ".join(render(template, situation=situation, earlier=earlier, short=False).split())


@pytest.fixture(scope="module")
def training_graph():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(32))

        def forward(self, x):
            return (x.softmax(-1) * self.weight).clamp(max=6.0)

    return capture(Model(), [torch.randn(4, 32)], "cpu", backward=True)


def test_a_training_graph_lists_both_passes_under_plain_names_that_are_all_defined(training_graph):
    forward, backward = listing(training_graph).split("\n# backward")
    assert "= clamp(mul, max=6.0)" in forward and "grad_clamp: float32[batch, 32]" in backward
    text = forward + backward
    defined = re.findall(r"([\w.]+): \w+\[", text)
    used = re.findall(r"(?m)= \w+\(([a-z_][\w.]*)|^the gradient of (?:x|self\.weight) is (\S+)", text)
    assert len(defined) == len(set(defined)) and {a or b for a, b in used} <= set(defined)
    assert backward.count("the gradient of") == 2 and not re.search(r":[:,)]", text)


def test_an_unrolled_loop_is_listed_by_its_first_and_last_steps():
    steps = [f"h_{k + 1}: f[4] = tanh(h_{k})" for k in range(20)]
    tail = f"out: f[80] = cat([{', '.join(f'h_{k + 1}' for k in range(20))}])"
    first, second, told, last, end = folded([*steps, tail])
    assert ([first, second, last], "17 more steps" in told) == ([*steps[:2], steps[-1]], True)
    assert end == "out: f[80] = cat([h_1, ... 18 more ..., h_20])"
    for unlike in ([f"h_{k}: f[{k}] = pool(h)" for k in range(20)], [f"self.w{k}: f[4]" for k in range(20)]):
        assert list(folded(unlike)) == unlike


@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_an_abridged_kernel_keeps_its_launches_and_says_what_each_function_writes(training_graph, dsl):
    excerpt = compile_graph(training_graph if dsl == "cpp" else training_graph.on("cuda"), dsl).excerpt
    short = abridged(excerpt, 0)
    assert len(short) < 0.7 * len(excerpt) and short.endswith(excerpt[excerpt.index("class _Fused") :])
    assert re.findall("Writes .*", short) == re.findall("Writes .*", excerpt) != []
    assert re.findall(r" nest\d\(", short) == re.findall(r" nest\d\(", excerpt)
    assert "\n    ...\n" not in abridged(excerpt, len(excerpt))


def test_the_parts_add_up_to_the_times_in_the_table_and_quote_their_lines():
    source = INSPECTION.prepared.problem.source.split("\n")
    line = next(k for k, text in enumerate(source, 1) if text.strip().startswith("return"))
    breakdown = Breakdown(
        eager=[TimeShare(name="topk", share=0.75, line=line), TimeShare(name="add", share=0.01, line=line)],
        kernel=[TimeShare(name="topk", share=0.9, line=line), TimeShare(name="run0", share=0.1, is_own=True)],
    )
    text = rendered("_standing", timing=timing(4, kernel_ms=2), breakdown=breakdown)
    assert "eager 8 ms" in text and "the generator's kernel 2 ms 1.96 ms to 2.04 ms 4.00x" in text
    assert f"75% 6 ms topk line {line}: {source[line - 1].strip()[:20]}" in text
    assert "1% 80 us smaller parts: add 24% 1.92 ms the rest" in text
    assert "90% 1.8 ms PyTorch's topk 10% 200 us its own run0 ```" in text


@pytest.mark.parametrize("measured", [timing(4, wobble=1.5), timing(4, contention=BUSY)], ids=["unsteady", "busy"])
def test_times_that_do_not_hold_come_with_no_ratio(measured):
    text = rendered("_standing", timing=measured)
    assert "eager 4 ms" in text and "4.00x" not in text and "their ratios" in text


def test_the_target_has_its_own_caches_and_only_the_facts_that_bear_on_the_graph(training_graph):
    caches = {"cache_bytes": {"L2": 512 << 10, "L3": 32 << 20}, "cache_cpus": {"L2": 1, "L3": 16}}
    machine = INSPECTION.prepared.machine.model_copy(update=caches | {"target": "avx2"})
    prepared = INSPECTION.prepared.model_copy(update={"machine": machine})
    text = rendered("_target", inspection=INSPECTION.model_copy(update={"prepared": prepared, "graph": training_graph}))
    assert "L2 512 KiB for each CPU, L3 32 MiB shared by 16 CPUs" in text
    assert "`expf`" in text and "register tiles" not in text and "mispredict" not in text


def test_a_rejections_values_reach_the_prompt_whole_after_a_long_diagnosis():
    gate = GateResult(gate="values", passed=False, detail="", excerpt="1.5 " * 500 + "end")
    earlier = LlmAttempt(id="1.1", idea=1, move="write", finding="rejected", diagnosis="x" * 9000, gates=[gate])
    assert gate.excerpt in rendered("_rejected", earlier)
