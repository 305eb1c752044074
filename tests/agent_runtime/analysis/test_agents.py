"""What the analysis agents conclude, on runs whose bottleneck and changes are known by construction."""

import json

import pytest

from agent_runtime.analysis.agents.analysts import ANALYSTS, DIFF, SPECIALISTS
from fusewright import InputError, ModelReceipt, analysts, analyze, compare
from tests.support import profiles
from tests.support.paths import STORED
from tests.support.profiles import (
    ADD,
    ALL_REDUCE,
    GEMM,
    H100,
    LOGS,
    ROCPROF,
    SOFTMAX,
    Trace,
    cpu_run,
    gpu_run,
    ncu_details,
    ncu_raw,
)

DURATION, COMPUTE, MEMORY, DRAM, _, _, OCCUPANCY, REGISTERS, _ = (name for name, *_ in profiles.NCU_METRICS)
WAITING = {COMPUTE: 10.0, MEMORY: 15.0, DRAM: 15.0}


def counters(name=profiles.FLIP, grid=2048, **more):
    return ncu_raw(name=name, grid=grid, more=more).encode()


def repeated(name, length, device=H100, **args):
    trace = Trace(device)
    for _ in range(10):
        (trace.kernel if device else trace.operator)(name, length, **args)
    return trace


def with_copies(name):
    trace = gpu_run(steps=1)
    return trace.kernel(name, 2000, category="gpu_memcpy", bytes=32_000_000).data


def with_collective(length=2000, stream=7):
    sizes = {"Collective name": "allreduce", "In msg nelems": 25_000_000, "Group size": 8, "dtype": "Float"}
    return Trace(H100).kernel(ALL_REDUCE, length, stream=stream, **sizes).kernel(GEMM, 1500)


def about(answer, topic):
    return [finding for finding in answer.findings if finding.topic == topic]


BOUND = [
    ("gemm", gpu_run().data),
    ("gemm", cpu_run(rows=2048).data),
    ("gemm", counters(GEMM, **{COMPUTE: 90.0, MEMORY: 40.0})),
    ("bandwidth", gpu_run(add_us=900).data),
    ("bandwidth", repeated("aten::mm", 3000, None, dims=[[1, 4096], [4096, 4096]]).data),
    ("bandwidth", ncu_details().encode()),
    ("bandwidth", ROCPROF["counter_collection"].encode()),
    ("launch", repeated(ADD, 2, gap=12).data),
    ("launch", repeated("aten::add", 2, None, dims=[[8], [8]], gap=3).data),
    ("compute", counters(**{COMPUTE: 90.0, MEMORY: 40.0})),
    ("latency", counters(**WAITING)),
    ("host", gpu_run(gap=5000).data),
    ("transfer", with_copies("Memcpy HtoD (Pageable -> Device)")),
    ("communication", with_collective().data),
    ("throttling", LOGS["amd-smi monitor"].encode()),
    ("unknown", repeated("mystery", 100).data),
    ("unknown", profiles.CUDA.encode()),
]


@pytest.mark.parametrize(("bound", "file"), BOUND, ids=[bound for bound, _ in BOUND])
def test_the_bottleneck_is_named(bound, file):
    assert analyze(file).bottleneck == bound


def test_shares_and_hot_kernels_account_for_the_run():
    found = analysts.analysis(gpu_run(gap=50).data)
    assert found.shares == pytest.approx({"gemm": 4000 / 5951, "bandwidth": 1000 / 5951, "launch": 951 / 5951})
    assert [(hot.label, hot.typical_us, hot.bound) for hot in found.hot] == [
        (GEMM[:45] + "...", 400, "gemm"),
        ("vectorized_elementwise_kernel<CUDAFunctor_add>", 100, "bandwidth"),
    ]


def test_changes_are_ranked_by_amdahls_law():
    product_us, sum_us = 2 * 4096**3 / 989e6 / 0.8, 3 * 4 * 16e6 / 3350e3 / 0.8
    gains = [(one.change, one.speedup) for one in analysts.recommendation(gpu_run(add_us=200).data).changes]
    assert gains == [
        ("tune_product", pytest.approx(600 / (product_us + 200), abs=1e-3)),
        ("tune_streaming", pytest.approx(600 / (400 + sum_us), abs=1e-3)),
    ]


def test_faster_kernels_are_not_advised_where_the_gpu_waits_for_each_launch():
    (only,) = analysts.recommendation(gpu_run(gap=300).data).changes
    assert (only.change, only.speedup) == ("graphs", pytest.approx((5000 + 19 * 300) / 5000, abs=1e-3))


@pytest.mark.parametrize(
    ("options", "peak"), [({}, 989), ({"device": "A100"}, 312), ({"device": "A100", "peak_tflops": 500}, 500)]
)
def test_the_roofline_takes_the_peaks_that_were_given_before_those_of_the_file(options, peak):
    product = about(analysts.compute(gpu_run().data, **options), "roofline")[0]
    assert product.figures["roofline_share"] == pytest.approx(2 * 4096**3 / 400e-6 / (peak * 1e12))


CONFLICTS = {
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": 3_000_000,
    "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum": 4_000_000,
}
SECTORS = {"memory_l2_theoretical_sectors_global": 4000, "memory_l2_theoretical_sectors_global_ideal": 1000}
IDLE_UNITS = {COMPUTE: 95.0, "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active": 0.0}
ATTENTION = Trace(H100).kernel(GEMM, 50).kernel(ADD, 40).kernel(SOFTMAX, 60).kernel(GEMM, 50).data
FOUND = [
    ("compute", counters(**WAITING, **{OCCUPANCY: 12.0, REGISTERS: 255}), "occupancy", "limited by registers"),
    ("compute", counters(grid=8), "more_blocks", "8 blocks leave most of the 132"),
    ("compute", ROCPROF["kernel_trace"].encode(), "spills", "64 bytes a thread spilled"),
    ("compute", counters("sgemm", **IDLE_UNITS), "lower_precision", "matrix units are 0% busy"),
    ("compute", ncu_details(rules=[("SOLFPRoofline", "80.5")]).encode(), "single_precision", "80% of its time"),
    ("compute", Trace(H100).kernel(ADD, 40).kernel(SOFTMAX, 60).data, "fuse", "2 calls in 1 run"),
    ("compute", ATTENTION, "fused_attention", "softmax_warp_forward"),
    ("memory", counters(), None, "DRAM 1.37 TB/s at 41% of peak"),
    ("memory", ROCPROF["counter_collection"].encode(), None, "75% miss L2"),
    ("memory", counters(**SECTORS), "coalesce", "75% of the sectors"),
    ("memory", ncu_details(rules=[("UncoalescedGlobalAccess", "40")]).encode(), "coalesce", "40% of its time"),
    ("memory", counters(**CONFLICTS), "pad_shared", "3,000,000 bank conflicts, 75%"),
    ("memory", profiles.CUDA.encode(), "pad_shared", "line 10"),
    ("memory", with_copies("Memcpy HtoD (Pageable -> Device)"), "pin", "copied 1 time, in 2 ms"),
    ("memory", with_copies("Unified Memory HtoD"), "resident", "Pages migrate"),
    ("latency", repeated(ADD, 2, gap=12).data, "graphs", "waits for launches for 109 us"),
    ("latency", gpu_run(gap=5000).data, "feed", "the longest is 5 ms"),
    ("latency", with_collective().data, "overlap", "2 ms overlaps no kernel"),
    ("latency", with_collective().data, "larger_messages", "87.5 GB/s over 8 ranks"),
    ("latency", LOGS["nvidia-smi csv"].encode(), "cool", "thermal throttling 67% of the time"),
    ("latency", profiles.SMI_TABLE.encode(), "power", "probably power throttling"),
]


@pytest.mark.parametrize(("agent", "file", "change", "words"), FOUND, ids=[row[3] for row in FOUND])
def test_a_specialist_finds_what_was_planted(agent, file, change, words):
    findings = getattr(analysts, agent)(file).findings
    assert [finding.change for finding in findings if words in finding.text] == [change], findings


def test_a_kernel_with_no_fault_gets_no_change():
    assert analyze(counters()).changes == ()


def test_work_beside_the_critical_path_gains_nothing():
    found = analysts.latency(with_collective(500, stream=20).data)
    assert about(found, "critical path")[0].figures["hidden_us"] == 500
    assert [finding.saves_us for finding in about(found, "collectives") if finding.saves_us] == []


def test_what_the_input_lacks_is_listed_with_the_vendors_command():
    def lacks(file):
        return {lack.topic: lack.how.split()[0] for lack in analysts.analysis(file).missing}

    assert lacks(gpu_run().data).items() >= {"bank conflicts": "ncu", "throttling": "nvidia-smi"}.items()
    assert (
        lacks(gpu_run(device=profiles.MI300X).data).items() >= {"misses": "rocprofv3", "throttling": "amd-smi"}.items()
    )
    assert lacks(cpu_run().data)["roofline"] == "--device"
    assert {"gaps", "misses", "bank conflicts"} & lacks(counters(**CONFLICTS)).keys() == {"gaps"}


@pytest.mark.parametrize(
    ("source", "pragma"), [(profiles.CUDA, "`#pragma unroll`"), (profiles.TRITON, "unroll_factor")]
)
def test_pragmas_are_suggested_only_when_asked_for(source, pragma):
    assert about(analysts.compute(source.encode()), "loop pragmas") == []
    (found,) = about(analysts.compute(source.encode(), advanced=True), "loop pragmas")
    assert pragma in found.text


def test_a_specialist_has_at_most_five_tools_and_every_tool_only_reads():
    assert [one.name for one in (*SPECIALISTS, DIFF) if len(one.tools) <= 5] == ["compute", "memory", "latency", "diff"]
    for one in ANALYSTS.values():
        assert {tool.name for tool in one.tools} == set(one.agent.card.tools)
        assert {tool.effect for tool in one.tools} == set(one.agent.card.scopes) == {"read"}


@pytest.mark.parametrize(
    ("question", "route"),
    [
        ("How do I profile this on an MI300X?", "profile"),
        ("Which counters do you need?", "profile"),
        ("Where does the time go?", "analyse"),
        ("Why is it so slow?", "analyse"),
        ("Is it memory bound?", "analyse"),
        ("How can I make it faster?", "recommend"),
        ("Is a kernel worth writing?", "recommend"),
        ("Why is it slower than last week?", "diagnose"),
        ("Why was my kernel rejected?", "diagnose"),
    ],
)
def test_a_questions_words_choose_the_route(question, route):
    report = analyze(counters(**CONFLICTS), question=question)
    assert (report.route, "in the question" in report.routed_by) == (route, True)
    assert (bool(report.changes), bool(report.collect)) == (route == "recommend", route == "profile")


def test_without_such_words_the_files_choose_and_a_given_route_always_does():
    run = counters()
    reports = (analyze(), analyze(run, question="Hm?"), analyze(run, baseline=run))
    assert [report.route for report in reports] == ["profile", "recommend", "diagnose"]
    assert analyze(run, question="What should I change?", route="analyse").route == "analyse"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: analyze(route="analyse"), "there are no files"),
        (lambda: analysts.memory(), "memory needs `files`"),
        (lambda: analysts.diff(counters()), "needs a `baseline`"),
        (lambda: analyze(baseline=counters()), "no `files` to compare"),
        (lambda: analyze(counters(), device="H1"), "no peaks are known for H1; .*H100"),
        (lambda: analyze(counters(), peak_gb_s=-1), "peak_gb_s"),
        (lambda: analyze(counters(), peek=1), "peek"),
    ],
)
def test_an_inquiry_that_cannot_be_answered_names_the_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def verdicts(comparison):
    return comparison.verdict, {row.name: row.verdict for row in comparison.kernels if row.verdict != "neutral"}


@pytest.mark.parametrize("seed", range(3))
def test_15_percent_in_one_kernel_is_found_and_noise_is_not(seed):
    for name, before, again, slower in (
        (ADD, gpu_run(seed=seed), gpu_run(seed=seed + 9), gpu_run(add_us=115, seed=seed + 9)),
        ("aten::gelu", cpu_run(seed=seed), cpu_run(seed=seed + 9), cpu_run({"gelu": 1.15}, seed=seed + 9)),
    ):
        assert verdicts(compare(before.data, again.data)) == ("neutral", {})
        assert verdicts(compare(before.data, slower.data)) == ("regressed", {name: "regressed"})
        assert verdicts(compare(slower.data, before.data)) == ("improved", {name: "improved"})


@pytest.mark.parametrize("marked", [True, False])
def test_a_longer_recording_is_no_regression(marked):
    found = compare(gpu_run(marked=marked).data, gpu_run(steps=30, marked=marked).data)
    assert (verdicts(found), len(found.notes), found.change) == (("neutral", {}), 1, pytest.approx(0))


def test_more_work_is_given_as_the_reason():
    row = compare(cpu_run().data, cpu_run(rows=589).data).kernels[0]
    assert (row.name, row.verdict, row.reason) == ("aten::mm", "regressed", "+15% work a call")


def test_a_gain_elsewhere_makes_up_for_a_loss_and_a_new_kernel_is_a_loss():
    before = gpu_run().data
    assert verdicts(compare(before, gpu_run(300, 120).data)) == ("improved", {GEMM: "improved", ADD: "regressed"})
    assert verdicts(compare(before, gpu_run().kernel(SOFTMAX, 300).data)) == ("regressed", {SOFTMAX: "regressed"})


def test_longer_gaps_between_the_same_kernels_are_a_regression():
    found = compare(gpu_run(gap=10).data, gpu_run(gap=60).data)
    assert verdicts(found) == ("regressed", {"(time between kernels)": "regressed"})


def test_a_busy_machine_is_allowed_for_and_said_to_be():
    found = compare(cpu_run().data, cpu_run({"mm": 1.2, "add": 1.3, "gelu": 1.25, "sum": 1.35, "_softmax": 1.28}).data)
    assert (verdicts(found), "quiet machine" in about(found, "conditions")[0].text) == (("neutral", {}), True)


def test_a_change_that_differs_from_call_to_call_is_put_down_to_the_machine_and_the_answer_says_so():
    def alone(*times_us):
        trace = profiles.Trace()
        for time_us in times_us * 10:
            trace.operator("aten::mm", time_us, [[512, 512]] * 2, gap=5)
        return trace.data

    assert compare(alone(1000, 1400), alone(1150, 1610)).verdict == "regressed"
    unsteady = compare(alone(1000, 1000), alone(1150, 1400))
    assert (unsteady.verdict, "unsteady" in unsteady.summary) == ("neutral", True)


def test_counters_and_conditions_that_moved_are_told():
    later = counters(**{DURATION: ("us", 1500.0), REGISTERS: 128})
    found = compare(counters(), [later, LOGS["nvidia-smi csv"].encode()])
    assert (found.verdict, "registers from 40 to 128" in about(found, "counters")[0].text) == ("regressed", True)
    assert "throttled during the later run" in about(found, "conditions")[0].text
    assert "AMD" in about(compare(gpu_run().data, gpu_run(device=profiles.MI300X).data), "conditions")[0].text


def test_a_receipt_is_narrated_on_its_own_evidence():
    measured, emulated = (analysts.correctness(STORED / name / "receipt.json") for name in ("search", "emulated"))
    assert (measured.verdict, emulated.verdict) == ("accepted", "accepted")
    assert "A call takes" in " ".join(measured.story) and "It has no time" in " ".join(emulated.story)
    assert analysts.correctness(counters()).verdict == "undecided"


def test_a_rejected_kernel_stays_rejected_however_fast_it_has_become():
    events = map(json.loads, (STORED / "v1/run/trace.jsonl").read_text().splitlines())
    result = next(event for event in events if "verdict" in event["payload"])
    assert analysts.correctness(json.dumps(result).encode()).verdict == "accepted"
    failed = {"accepted": False, "timing": None, "gates": [{"gate": "values", "passed": False, "detail": "3 is not 4"}]}
    wrong = json.dumps(result["payload"]["verdict"] | failed).encode()
    assert analyze(wrong).route == "diagnose"
    told = analyze(wrong, gpu_run(200).data, baseline=gpu_run().data).narration
    assert (told.verdict, told.comparison.verdict) == ("rejected", "improved")
    assert told.story[0] == "It failed the values gate: 3 is not 4"


def test_receipts_differ_only_if_their_intervals_are_apart():
    receipt = json.loads((STORED / "search/receipt.json").read_text())

    def timed(low, median, high):
        timing = receipt["timing"] | {"kernel_ms": {"low": low, "median": median, "high": high}}
        return json.dumps(receipt | {"timing": timing}).encode()

    found = [compare(timed(0.95, 1, 1.05), timed(low, 1.15, 1.2)).verdict for low in (1.1, 1.0)]
    assert found == ["regressed", "neutral"]


def test_a_models_receipt_is_narrated_and_compared_by_its_whole_time():
    machine = json.loads((STORED / "v1/receipt.json").read_text())["machine"]
    plan = {"model": "Net", "machine": machine, "time_ms": 10, "attainable_speedup": 1, "groups": [], "left": []}

    def receipt(time_ms):
        timing = {"rounds": 9, "original_ms": dict.fromkeys(("low", "median", "high"), time_ms), "optimized": None}
        told = {"fusewright": "0", "created": "today", "outcome": "unchanged", "summary": "No swap helped."}
        return ModelReceipt(**told, plan=plan, swaps=(), outputs=None, timing=timing)

    assert analysts.correctness(receipt(10)).summary == "Net: unchanged: No swap helped."
    assert verdicts(compare(receipt(10), receipt(12))) == ("regressed", {"Net": "regressed"})
