"""The workflow's decisions, on the results of a stored run."""

import copy

import pytest

from agent_runtime.builtin.designer import DESIGNER
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.jobs import Schedules
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.tuning.space import schedules_for
from orchestrator.storage.record import Record
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.advance import advance
from orchestrator.workflow.conclusion import conclude
from tests.support.paths import STORED

COMPILER = {"schedules": lambda request: Schedules(schedules=schedules_for(request))}
RECORD = RunFolder.open(STORED / "v1/run").record()
RUN, VERIFIED = RECORD.run, f"{RECORD.run.id}.0.verifier"


def with_review(**changes):
    results = copy.deepcopy(RECORD.results)
    results[VERIFIED]["verdict"]["accepted"] = changes["finding"] != "rejected"
    results[VERIFIED] |= changes
    return results


def test_the_next_step_follows_from_the_record_alone():
    done = {}
    for agent, (step_id, result) in zip(
        ("planner", "designer", "kernel-gen", "verifier"), RECORD.results.items(), strict=True
    ):
        (step,) = advance(Record(RUN, done))
        assert (step,) == advance(Record(RUN, done))
        assert (step.agent, step.id) == (agent, step_id)
        done[step_id] = result
    assert conclude(RUN, advance(RECORD)).receipt.outcome == "kernel"


def test_rejected_products_get_a_third_try_in_the_library():
    results = with_review(finding="rejected", diagnosis="failed the values gate")
    results[f"{RUN.id}.0.kernel-gen"]["schedule"]["products"] = True
    results[f"{RUN.id}.0.planner"]["inspection"]["partition"]["delegated"] = [
        {"op": "aten.mm", "library": True, "operations": 10**9}
    ]
    results |= {step_id.replace(".0.", ".1."): result for step_id, result in results.items()}
    (step,) = advance(Record(RUN, results))
    schedules = DESIGNER.answer(step.envelope(""), COMPILER, print).payload["schedules"]
    assert step.id == f"{RUN.id}.2.designer" and schedules
    assert not any(schedule[bold] for schedule in schedules for bold in ("products", "winograd", "algebra"))


def test_a_rejected_kernel_is_tried_once_more_with_another_schedule_and_never_delivered():
    results = with_review(finding="rejected", diagnosis="failed the values gate")
    (step,) = advance(Record(RUN, results))
    request = Envelope(
        trace_id="", sender="", recipient="", payload_type=step.payload_type, payload=step.payload.model_dump()
    )
    schedules = DESIGNER.answer(request, COMPILER, print).payload["schedules"]
    assert step.id == f"{RUN.id}.1.designer"
    assert step.payload.rejected[0].model_dump() not in schedules
    results |= {step_id.replace(".0.", ".1."): result for step_id, result in results.items()}
    with pytest.raises(NoKernelError, match="failed the values gate"):
        conclude(RUN, advance(Record(RUN, results)))


def test_a_kernel_no_faster_than_eager_is_discarded_and_claims_no_time():
    delivery = conclude(RUN, advance(Record(RUN, with_review(finding="no faster", diagnosis="no faster than eager"))))
    receipt = delivery.receipt
    assert (receipt.outcome, receipt.timing, receipt.gates) == ("unchanged", None, ())
    assert "no faster" in receipt.summary and receipt.attempts[0].timing
    assert "ctypes" not in delivery.kernel
    assert receipt.why_slow.startswith("It took ") and receipt.why_slow in receipt.summary
