"""What a search pays for and what it delivers, with every agent's answer made to order."""

import json

import pytest

from agent_runtime.builtin.estimates import time_ms_in
from agent_runtime.builtin.planner import _proposal
from agent_runtime.contracts.conversation import LlmUse, SearchBudget, Usage
from agent_runtime.contracts.jobs import Assembled
from agent_runtime.contracts.messages import Optimize
from agent_runtime.contracts.problem import Absent, sha256
from agent_runtime.contracts.scorecard import Scorecard, ScoredLaunch
from agent_runtime.contracts.steps import Plan, Review
from agent_runtime.contracts.tasks import Diagnosis, Proposal, Sketch, Written
from agent_runtime.contracts.verdict import GateResult, Resources
from agent_runtime.core.findings import classify
from agent_runtime.errors import InputError, NoKernelError
from orchestrator.storage.record import Record
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.advance import advance
from orchestrator.workflow.conclusion import conclude
from orchestrator.workflow.drivers.files import deliver, write_report
from tests.support.paths import STORED
from tests.support.timings import timing

STORED_RUN = RunFolder.open(STORED / "v1/run").record()
PLAN, DESIGN, CANDIDATE, REVIEW = STORED_RUN.results.values()
H100 = Absent(device="cuda", target="sm_90", name="NVIDIA H100")
EAGER_MS, FLOOR_MS = 20, 1


def kernel(cost):
    """A kernel whose text says what it takes in ms or, with no GPU, how many launches it makes. 0 is a wrong one."""
    return f"class ModelNew: {cost}"


def tuned(cost, **more):
    return Written(code=kernel(cost), tool_calls=9, **more)


def ideas(*expected_ms):
    return "\n".join(f"IDEA: Number {k}\nROUTE: kernel-gen\nEXPECT: {ms} ms\nWhy." for k, ms in enumerate(expected_ms))


def reviewed(source, machine):
    is_followed = "CUDA" not in source
    cost = float(source.rpartition(" ")[2]) if source.startswith("class ModelNew") else EAGER_MS
    found = {"accepted": bool(cost), "kernel_sha256": sha256(source), "machine": machine, "timing": None}
    if not cost:
        found["gates"] = (GateResult(gate="values", passed=False, detail="it is wrong"),)
    elif machine.emulates:
        launch = ScoredLaunch(name="k", bytes_moved=10**8 if is_followed else None, blocks=999, busy_blocks=999)
        found["scorecard"] = Scorecard(launches=(launch,) * int(cost), least_bytes=10**8, processors=132)
        found["resources"] = (Resources(kernel="k"),)
    else:
        found["timing"] = timing(EAGER_MS / cost, cost).model_copy(update={"floor_ms": FLOOR_MS})
    verdict = Review.model_validate(REVIEW).verdict.model_copy(update=found)
    finding, diagnosis = classify(verdict)
    return Review(verdict=verdict, finding=finding, diagnosis=diagnosis)


def search(proposal="STOP: No.", written=(), generator=10, given=None, absent=None, tokens=40_000, has_llm=True):
    """Returns the delivery, and the keys of the steps that asked an LLM."""
    order = Optimize(source=STORED_RUN.run.problem.source, kernel=None if given is None else kernel(given))
    run = STORED_RUN.run.model_copy(update={"airgap": not has_llm, "problem": order.problem()})
    plan = json.loads(json.dumps(PLAN))
    plan["inspection"]["prepared"]["machine"]["emulates"] = absent
    plan["inspection"]["given_code"] = order.kernel or ""
    plan = Plan.model_validate(plan | {"budget": SearchBudget() if has_llm else None})
    proposals, written, record, asked = iter([proposal]), iter(written), Record(run, {}), []
    answers = {
        "plan": lambda _: plan,
        "design": lambda _: DESIGN,
        "generate": lambda _: CANDIDATE | {"source": kernel(generator)},
        "verify": lambda request: reviewed(request.source, plan.inspection.prepared.machine),
        "propose": lambda _: _proposal(text) if (text := next(proposals, None)) else Proposal(),
        "sketch": lambda _: Sketch(text="Tiles.", predicted_ms=3),
        "write": lambda _: next(written, Written(stopped="No more.")),
        "assemble": lambda job: Assembled(source=job.code),
        "diagnose": lambda _: Diagnosis(),
    }
    while isinstance(steps := advance(record), tuple):
        for step in steps:
            answer = answers[step.payload_type](step.payload)
            record.results[step.id] = answer if isinstance(answer, dict) else answer.model_dump(mode="json")
            if step.payload_type in ("propose", "sketch", "write"):
                asked.append(step.id.removeprefix(f"{run.id}.").rpartition(".")[0])
            if step.payload_type == "write":
                use = LlmUse.model_construct(provider="p", model="m", step="", usage=Usage(output_tokens=tokens))
                record.uses[step.id] = [use]
    return conclude(run, steps), asked


@pytest.mark.parametrize(
    ("proposal", "written", "tokens", "asked", "best"),
    [
        (ideas(4, 5), [tuned(4, stopped="Done.")], 90_000, [], 4),
        (ideas(4, 5), [tuned(4, stopped="Done.")], 40_000, ["propose.2"], 4),
        (ideas(4, 5), [tuned(4)], 90_000, [], 4),
        (ideas(4, 5), [tuned(4), tuned(3)], 40_000, ["write.1.2"], 3),
        (ideas(4, 5), [tuned(1.1)], 1000, [], 1.1),
        (ideas(4, 5), [tuned(0, stopped="Done."), tuned(4)], 40_000, ["write.1.2"], 4),
        (ideas(4, 5), [tuned(11), tuned(5)], 90_000, ["write.2.1"], 5),
        (ideas(2, 3), [tuned(8), tuned(3)], 90_000, ["write.2.1"], 3),
    ],
    ids=[
        "a dear win ends it",
        "a cheap win asks the planner again",
        "a dear idea is not improved",
        "a cheap one is",
        "near the roofline",
        "wrong code is repaired despite STOP",
        "the second idea follows a loss",
        "or a win that falls well short",
    ],
)
def test_a_tuned_kernel_gets_another_conversation_only_where_that_may_gain(proposal, written, tokens, asked, best):
    delivery, steps = search(proposal, written, tokens=tokens)
    assert (steps, delivery.kernel) == (["propose.1", "write.1.1", *asked], kernel(best))


def test_an_idea_that_is_given_up_at_the_workbench_counts_as_an_attempt():
    written = [tuned(0)] * 5 + [Written(stopped="It cannot work.", tool_calls=9)] * 2
    delivery, steps = search(ideas(4, 5, 6), written)
    assert (steps[-1], delivery.receipt.search.ending) == ("write.2.1", "attempts spent")


def test_the_designers_prediction_is_kept_beside_the_measurement():
    delivery, steps = search("IDEA: Tile it\n**Route:** designer\nWhy.", [tuned(4)], tokens=90_000)
    (idea,) = delivery.receipt.search.ideas
    assert (steps[1], idea.reason, idea.predicted_ms, idea.measured_ms) == ("sketch.1.1", "Why.", 3, 4)


@pytest.mark.parametrize(
    ("text", "ms"),
    [("120 us", 0.12), ("about 1,200µs, from 2 steps", 1.2), ("80-100 microseconds", 0.1), ("**2.5 ms**", 2.5)],
)
def test_a_time_is_read_as_models_write_it(text, ms):
    assert (time_ms_in(text), time_ms_in("3 stages\n5 ms")) == (pytest.approx(ms), None)


def test_with_no_gpu_the_search_goes_on_by_the_scorecard_and_claims_no_time():
    written = [Written(code=kernel(launches)) for launches in (3, 2, 1)]
    delivery, steps = search("IDEA: Fuse\nROUTE: kernel-gen", written, generator=3, absent=H100)
    assert (delivery.receipt.author, steps[-1]) == ("model", "write.1.3")
    assert (delivery.receipt.search.ending, delivery.receipt.timing) == ("little to gain", None)
    assert "chosen by its scorecard" in delivery.receipt.summary and "was 3 launches" in delivery.receipt.summary
    kept = search("IDEA: Fuse\nROUTE: kernel-gen", [tuned(9)], generator=10, absent=H100)[0].receipt
    assert kept.author == "generator" and "none with a clearly better scorecard" in kept.summary
    assert search(generator=1, absent=H100)[1] == []


@pytest.mark.parametrize(
    ("options", "author", "best", "told"),
    [
        ({"given": 0, "written": [tuned(4)]}, "model", 4, "yours, mended"),
        ({"given": 0, "written": [tuned(10.1)]}, "model", 10.1, "yours, mended"),
        ({"given": 0, "written": [tuned(1.0)], "generator": 1, "absent": H100}, "model", 1.0, "is as good"),
        ({"given": 0, "written": [tuned(15)]}, "generator", 10, "Attempt 0.2 mends it"),
        ({"given": 0, "written": [tuned(2)], "generator": 1, "absent": H100}, "generator", 1, "Attempt 0.2 mends it"),
        ({"given": 5, "written": [tuned(4)]}, "model", 4, "yours, made faster"),
        ({"given": 90, "written": [tuned(4)]}, "model", 4, "yours, made faster"),
        ({"given": 5, "written": [tuned(6)]}, "user", 5, "your kernel.py, unchanged"),
        ({"given": 10.1, "has_llm": False}, "user", 10.1, "judged and not tuned"),
        ({"given": 19.9, "generator": 0, "has_llm": False}, "user", 19.9, "unchanged"),
        ({"given": 0, "has_llm": False}, "generator", 10, "judged and not mended"),
    ],
)
def test_the_user_gets_back_nothing_slower_or_less_right_than_they_gave(options, author, best, told):
    delivery, _ = search(**options)
    receipt = delivery.receipt
    assert (receipt.author, delivery.kernel, told in receipt.summary) == (author, kernel(best), True)
    assert receipt.started_from.kernel_sha256 == sha256(kernel(options["given"]))


def test_a_scorecard_that_cannot_see_inside_a_launch_never_replaces_the_users_kernel():
    delivery, _ = search(given="CUDA 3", generator=0, written=[tuned("CUDA 1")], absent=H100)
    receipt = delivery.receipt
    assert (receipt.author, delivery.kernel, receipt.search.runner_up) == ("user", kernel("CUDA 3"), "0.2")
    assert "cannot show that it is faster than yours" in receipt.summary
    assert search(given=3, generator=0, written=[tuned(1)], absent=H100)[0].kernel == kernel(1)


def test_a_kernel_that_fails_when_it_is_judged_again_is_not_delivered(monkeypatch):
    later, seen, at_first = {kernel(10): kernel(0), kernel(4): kernel(30)}, set(), reviewed

    def fickle(source, machine):
        review = at_first(later[source] if source in seen else source, machine)
        seen.add(source)
        return review

    monkeypatch.setitem(globals(), "reviewed", fickle)
    receipt = search(ideas(4), [tuned(4)], tokens=90_000)[0].receipt
    assert receipt.outcome == "unchanged" and "failed on fresh seeds" in receipt.notes[0]


def test_with_no_gpu_the_planner_is_not_paid_for_ideas_that_would_not_be_tried():
    _, steps = search("IDEA: Fuse\nROUTE: kernel-gen", [tuned(2, stopped="Done.")], generator=5, absent=H100)
    assert steps == ["propose.1", "write.1.1"]


def test_a_kernel_that_is_slower_than_eager_gives_way_and_one_that_is_wrong_is_never_delivered():
    assert search(given=90, generator=0, has_llm=False)[0].receipt.outcome == "unchanged"
    with pytest.raises(NoKernelError, match=r"Your kernel\.py was rejected.*not mended"):
        search(given=0, generator=0, has_llm=False)
    with pytest.raises(InputError, match="has no `ModelNew`"):
        Optimize(source="x", kernel="class Model: pass").problem()


def test_the_users_kernel_is_kept_even_if_it_is_an_earlier_result_that_cost_nothing(tmp_path):
    deliver(search(generator=10, has_llm=False)[0], tmp_path)
    faster = search(generator=5, given=10, has_llm=False)[0]
    deliver(faster, tmp_path)
    assert sorted(file.read_text() for file in tmp_path.glob("kernel*.py")) == [kernel(10), kernel(5)]


def test_a_search_that_finds_nothing_has_a_receipt_which_leaves_an_earlier_kernels_alone(tmp_path):
    failed, _ = search(ideas(4), [tuned(0)] * 6, generator=0)
    assert (type(failed.failure), failed.ending[0], failed.receipt.cost.tokens) == (NoKernelError, "failed", 200_000)
    deliver(failed, tmp_path / "new")
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["receipt.json"]

    deliver(search(has_llm=False)[0], out := tmp_path / "old")
    before = {file: file.read_bytes() for file in out.iterdir()}
    deliver(failed, out)
    (aside,) = set(out.iterdir()) - set(before)
    assert json.loads(aside.read_text())["outcome"] == "failed"
    assert all(file.read_bytes() == data for file, data in before.items())
    assert write_report("", out, "another run").name != "report.html"
