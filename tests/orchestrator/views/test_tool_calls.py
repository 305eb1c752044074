"""An LLM's tool calls, from `dispatch` to a run's page and the terminal."""

import contextlib

import pytest

from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.envelope import Envelope, ToolUse, now
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import MOST_TRACED_CODE_CHARACTERS, dispatch
from agent_runtime.core.tool import Returned, Tool
from agent_runtime.errors import InputError
from orchestrator.storage.run_store import RunSummary
from orchestrator.views.narration import gist
from orchestrator.views.run import view_of

CODE = 'SOURCE = r"""\n    printf("%d\\n",  x);  // é\n"""\n'
STEP = Envelope(
    id="r.write.1.2.kernel-gen",
    trace_id="r",
    sender="orchestrator",
    recipient="kernel-gen",
    payload_type="write",
    payload={"allowance": {"step": "abc.write.1.2"}, "move": "write"},
)


class Draft(Contract):
    code: str


def traced(*calls):
    def write(context, draft):
        context.note("tool", ToolUse(tool="try_out", duration_s=1))
        if not draft.code:
            raise InputError("there is no code")
        return Returned(value="Draft 1.\n  error:  here\n  ^")

    events, card = [], AGENTS["kernel-gen"].card.model_copy(update={"tools": ("write",)})
    context = Context(card, STEP, {}, events.append)
    for arguments in calls:
        with contextlib.suppress(InputError):
            dispatch(context, Tool("write", "read", Draft, Returned, "Writes.", write), arguments)
    return events


def view(events):
    summary = RunSummary(id="r", problem="p.py", created=now(), state="running", detail="")
    return view_of(summary, [STEP, *events], None, highlight=True)


def test_a_step_that_has_not_ended_shows_its_calls_with_their_code_and_not_their_runner_jobs():
    events = traced({"code": CODE}, {"code": ""})
    shown = view(events)
    written, refused = shown.tool_calls
    assert (written.attempt, written.arguments, written.result) == (
        "1.2",
        {"code": CODE},
        "Draft 1.\n  error:  here\n  ^",
    )
    assert (refused.is_error, refused.result) == (True, "there is no code")
    assert ["".join(text for _, text in row[2]) for row in shown.listings["call 0 code"]] == CODE.splitlines()
    assert [gist(STEP if event.parent_id == STEP.id else None, event) for event in events] == [
        None,
        "1.2: write(code: 3 lines): Draft 1. (and 2 more lines)",
        None,
        '1.2: write(code: "") failed: there is no code',
    ]


def test_the_calls_that_a_steps_own_code_makes_are_not_the_llms():
    step = STEP.model_copy(update={"payload_type": "propose", "payload": {"allowance": {"step": "abc.propose.1"}}})
    uses = (ToolUse(tool=name, duration_s=0, arguments='{"name": "simd"}') for name in ("ask_memory", "read_skill"))
    assert [gist(step, step.reply("tool", use)) for use in uses] == [None, "read_skill(name: simd)"]


@pytest.mark.parametrize("padding", range(4))
def test_code_that_is_too_long_for_the_trace_is_shown_from_its_start(padding):
    code = " " * padding + 'x"\n' * MOST_TRACED_CODE_CHARACTERS
    (call,) = view(traced({"code": code})).tool_calls
    assert call.arguments["code"].startswith(code[:20_000])
    assert len(call.arguments["code"]) < MOST_TRACED_CODE_CHARACTERS
