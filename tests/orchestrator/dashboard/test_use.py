"""The dashboard as a person uses it: it loses nothing, does nothing twice, and tells the truth."""

import json
import re
import threading

import pytest

from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.bus.journal import Journal
from agent_runtime.bus.presence import Presence
from agent_runtime.contracts.conversation import LlmUse
from agent_runtime.contracts.envelope import Envelope, Failure, ToolUse, now
from agent_runtime.contracts.messages import Heartbeat
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.core.loop.readiness import ready_llms
from orchestrator.storage.run_store import RunStore
from tests.support.browsing import (
    ask_approval,
    bury,
    lose_the_next_reply,
    paste,
    press,
    retype,
    saved,
    stop_time,
    tab_to,
    visit,
)
from tests.support.model_server import Say
from tests.support.paths import STORED
from tests.support.searching import RUNNING_MAX, block, by_sleeps, remember_jobs, team
from tests.support.servers import eventually
from tests.support.timings import script_timing, timing, with_memory

pytestmark = [pytest.mark.web, pytest.mark.needs("chromium", "playwright")]
NEEDS_MODELS = pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")
ZEROS = (
    "import torch\nclass ModelNew(torch.nn.Module):\n    def forward(self, x):\n        return torch.empty_like(x)\n"
)


def orders(api):
    """Oldest first."""
    return [RunStore(api.producer).order(run.id) for run in reversed(api.client.list_runs().items)]


def optimise(page, expect):
    """Starts the run, and comes back to the form."""
    page.get_by_label("The problem's code").press("Control+Enter")
    expect(page.get_by_role("button", name="Cancel the run")).to_be_visible()
    page.go_back()


def answer(api, bus, message_id, payload_type, payload):
    reply = Envelope(
        trace_id="t", sender="s", recipient="r", payload_type=payload_type, payload=payload, parent_id=message_id
    )
    bus.admin.set(f"fw:result:{message_id}", reply.model_dump_json())


@NEEDS_MODELS
def test_everything_can_be_done_by_keyboard_alone(page, expect, api, bus, models, runner, monkeypatch, tmp_path):
    def say(to, text):
        tab_to(page, page.get_by_label("To", exact=True))
        page.keyboard.press("Home")
        while page.locator("select[name=to]").input_value() != to:
            page.keyboard.press("ArrowDown")
        tab_to(page, page.get_by_label("The message"))
        page.keyboard.type(text)
        page.keyboard.press("Control+Enter")
        expect(page.get_by_label("The message")).to_have_value("")
        return page.get_by_role("article").first

    remember_jobs(runner, monkeypatch)
    script_timing(runner, monkeypatch, by_sleeps)
    prompts = team(models, describe=[Say("Along which axis?"), block(RUNNING_MAX)], chat=[Say("Hello, Ada.")])
    api.staff(ready_llms({"ladder": "anthropic", "model": "m", "budget.attempts": 1}))
    for pool in ("planner", "designer", "kernel-gen", "verifier", "runner"):
        api.client.create_deployment(pool, team="a")
    ask_approval(bus, "first")
    bury(bus, "lost")

    page.goto(f"{api.url}/#/runs")
    expect(page.get_by_label("Token")).to_be_focused()
    page.keyboard.type(f"{api.token}\n")
    expect(page.get_by_role("option", name="gated_activation.py")).to_be_attached()
    tab_to(page, page.get_by_label("The problem's code"))
    paste(page, RUNNING_MAX)
    press(page, "Optimise")
    expect(page.get_by_role("heading", level=1)).to_have_text("problem.py kernel")
    assert "running_max" in saved(page, "Download kernel.py", tmp_path).read_text()

    press(page, "Judge", "link")
    for box, text in (("The problem's code", RUNNING_MAX), ("The kernel's code", ZEROS)):
        tab_to(page, page.get_by_label(box))
        paste(page, text)
    tab_to(page, page.locator("summary"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_label("Seed"))
    page.keyboard.type("1234\n")
    expect(page.get_by_role("dialog").locator(".pill.bad")).to_have_text("rejected")
    expect(page.get_by_role("dialog")).to_contain_text("seed 1234")
    assert "seed=1234" in saved(page, "Download reproduce.py", tmp_path).read_text()
    page.keyboard.press("Escape")

    press(page, "Console", "link")
    expect(say("planner", "A running maximum")).to_contain_text("Along which axis?")
    expect(say("planner", "The last")).to_contain_text("class Model")
    assert re.search("A running maximum.*Along which axis.*The last", prompts["describe"][1])
    press(page, "Deny")
    for to in ("designer", "kernel-gen", "verifier", "runner", "analyst"):
        say(to, "hi")
    for to, said in (("verifier", "Hello, Ada."), ("runner", "I am a-runner-1"), ("analyst", "Record ")):
        expect(page.get_by_role("article", name=f" to {to}")).to_contain_text(said)
    expect(page.get_by_text("Denied; nothing was run.")).to_be_visible()
    expect(page.locator("article .pill.good")).to_have_count(7)
    assert page.locator("optgroup[label=Analysis] option").all_text_contents() == list(ANALYSTS)

    press(page, "Fleet", "link")
    press(page, "Approve")
    press(page, "Replay lost")
    expect(page.get_by_label("Dead letters", exact=True)).to_contain_text("Hello, Ada.")
    expect(page.get_by_label("Dead letters", exact=True)).to_be_focused()
    assert (api.client.status().approvals_pending, api.client.list_runs().total) == (0, 1)
    page.reload()
    expect(page.get_by_label("Dead letters", exact=True)).to_contain_text("Hello, Ada.")


def test_a_second_press_never_acts_on_the_next_row(page, expect, api, bus, monkeypatch):
    def left():
        return api.client.list_approvals().total + api.client.list_dead_letters().total

    def elapse(ms):
        """Once the page has heard from the server."""
        with page.expect_response("**/dead-letters?*"):
            Journal(api.producer.connection).event("fleet", "a", "changed")
        page.clock.run_for(ms)

    monkeypatch.setattr("orchestrator.api.http.live.TICK_S", 0.02)
    api.client.create_deployment("designer", team="a")
    for k in range(7):
        ask_approval(bus, f"request-{k}")
        bury(bus, f"letter-{k % 3}")
    stop_time(page)
    page.goto(api.link)
    presses = [("Approve", 0), ("Approve", 300), ("Deny", 1000), ("Replay", 400)]
    for name, gap_ms in [*presses, ("Approve", "Enter"), ("Deny", "held")]:
        before, button = left(), page.get_by_role("button", name=re.compile(f"^{name}")).first
        button.hover()
        with page.expect_response(lambda response: response.request.method == "POST"):
            if gap_ms in ("Enter", "held"):
                button.focus()
                page.keyboard.down("Enter")
            else:
                page.mouse.down()
                page.mouse.up()
        if gap_ms == "Enter":
            page.keyboard.up("Enter")
        if gap_ms in ("Enter", "held"):
            for ms in (300, 1200):
                elapse(ms)
                page.keyboard.down("Enter")
            page.keyboard.up("Enter")
        else:
            elapse(gap_ms)
            page.mouse.down(click_count=2 if gap_ms < 500 else 1)
            page.mouse.up(click_count=2 if gap_ms < 500 else 1)
        elapse(1300)
        expect(page.get_by_role("button", name=re.compile("^(Approve|Replay)"))).to_have_count(before - 1)
        page.clock.run_for(1000)
        assert left() == before - 1, (name, gap_ms)

    page.get_by_role("button", name="Discard").first.dblclick()
    page.get_by_role("dialog").get_by_role("button", name="Discard").dblclick()
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert api.client.list_dead_letters().total == 1


def test_dead_letters_are_explained_and_paged_and_a_replay_is_never_lost(page, expect, api, bus):
    api.client.create_deployment("designer", team="a")
    for k in range(5):
        bury(bus, f"old-{k}")
    bury(bus, "orphan", "retired", deaths=[{"worker": "a-retired-1", "at": now()}])
    Journal(api.producer.connection).note_exit("a-retired-1", "it ran out of memory")
    page.goto(api.link)
    newest = page.get_by_label("Dead letters", exact=True).get_by_role("article").first
    expect(newest).to_contain_text(re.compile("from ada to retired.*about orphan.*a-retired-1: it ran out of memory"))
    press(page, "Replay orphan")
    expect(newest).to_contain_text("Not replayed: retired is gone")
    press(page, "Older dead letters")
    lose_the_next_reply(page, "**/replay")
    press(page, "Replay old-0")
    expect(newest).to_contain_text(re.compile("Replay of chat.*It waits because designer is starting"))
    expect(page.get_by_label("Replay orphan")).to_be_visible()


def test_every_click_on_plus_counts_and_scaling_says_what_happens(page, expect, api):
    def replicas():
        return {d.spec.type: (d.spec.replicas.min, d.spec.replicas.max) for d in api.client.list_deployments().items}

    for pool, count in (("planner", 1), ("designer", {"min": 1, "max": 4}), ("verifier", 0)):
        api.client.create_deployment(pool, team="a", replicas=count)
    page.goto(api.link)
    page.get_by_label("Scale up a-planner").click(click_count=4)
    page.get_by_label("Scale up a-designer").click()
    page.get_by_label("Start a-verifier").dblclick()
    for said in ("a-planner is set to 5 replicas", "between 2 and 4 replicas", "a-verifier is set to 1 replica"):
        expect(page.locator("#toasts")).to_contain_text(said)
    assert replicas() == {"planner": (5, 5), "designer": (2, 4), "verifier": (1, 1)}


def test_the_filter_finds_what_rows_show_and_updates_leave_the_focus_alone(page, expect, api, bus, monkeypatch):
    busy = Heartbeat(at=0, activity="executing", idle_s=0, handled=0)
    monkeypatch.setattr("agent_runtime.bus.presence.HEARTBEAT_TTL_S", 900)
    for name, kind, beat in (("ada", "verifier", busy), ("bob", "planner", busy.model_copy(update={"approvals": 1}))):
        api.client.create_deployment(kind, name=name)
        Presence(bus.connect("agent")).beat(name, beat)
    for k in range(12):
        Journal(api.producer.connection).event("fleet", "x", f"event {k}.")
    page.goto(api.link)
    for words, name in (("working", "ada"), ("verifier", "ada"), ("Planner waiting", "bob"), ("approval", "bob")):
        retype(page.get_by_label("Filter the replicas"), words)
        expect(page.locator("tr.member .unbroken")).to_have_text([name])
    press(page, "Older events")
    expect(page.get_by_text("event 0.")).to_be_visible()
    expect(page.get_by_label("Older events")).to_be_focused()
    tab_to(page, page.get_by_label("Restart bob"))
    ask_approval(bus, "new")
    api.client.create_deployment("planner", name="al")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()
    expect(page.get_by_label("Restart bob")).to_be_focused()


def test_a_login_serves_every_tab_and_a_bad_link_does_not_hang(page, expect, api):
    page.goto(f"{api.url}/#token=")
    expect(page.get_by_label("Token")).to_be_focused()
    other = page.context.new_page()
    other.goto(api.link)
    expect(page.get_by_role("heading", name="Fleet")).to_be_visible()
    other.goto(f"{api.url}/?#token=stale")
    expect(other.get_by_role("heading", name="Fleet")).to_be_visible()
    other.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_draft_survives_and_new_code_inherits_nothing(page, expect, api):
    visit(page, api, "Runs")
    code, sizes = page.get_by_label("The problem's code"), page.get_by_label("Sizes")
    code.press_sequentially("mine = 1")
    page.get_by_label("Use no language model").check()
    page.reload()
    other = page.context.new_page()
    other.goto(page.url)
    expect(other.get_by_label("The problem's code")).to_have_value("mine = 1")
    retype(other.get_by_label("The problem's code"), "other")
    other.close()
    page.reload()
    expect(code).to_have_value("mine = 1")

    page.get_by_label("Start from an example").select_option("softmax_any_length.py")
    page.locator("summary").click()
    sizes.press_sequentially("rows=8, shape=(2, 3);eps = 1e-5")
    page.get_by_label("Eval mode").check()
    page.get_by_label("Most dollars").press_sequentially("0.5")
    optimise(page, expect)
    expect(page.locator("summary")).to_contain_text("--eval")
    code.focus()
    paste(page, "pasted = 2")
    optimise(page, expect)
    example, pasted = orders(api)
    assert (example["filename"], example["eval"]) == ("softmax_any_length.py", True)
    assert example["set"] == {"rows": "8", "shape": "(2, 3)", "eps": "1e-5"}
    assert pasted == {"source": "pasted = 2", "airgap": True, "budget": {"usd": 0.5}}
    page.get_by_role("button", name="problem.py (1 line)").click()
    expect(code).to_have_value("mine = 1")

    for label, text, said in (
        ("Sizes", "rows:64 n=8", "rows:64"),
        ("Sizes", "n=8 rows 64", "“rows”"),
        ("Sizes", "n=8 n=9", "twice"),
        ("Model attempts", "0", "Model attempts"),
    ):
        page.locator("summary").click()
        retype(page.get_by_label(label), text)
        page.locator("summary").click()
        page.get_by_role("button", name="Optimise").click()
        expect(page.get_by_role("alert").filter(has_text=said)).to_be_visible()
        expect(page.get_by_label(label)).to_be_focused()
        page.locator("summary").click()
    assert len(orders(api)) == 2


def test_sending_again_after_a_lost_reply_and_a_reload_does_the_work_once(page, expect, api):
    for view, label, text in (("Runs", "The problem's code", "x = 1"), ("Console", "The message", '{"source": "y"}')):
        visit(page, api, view)
        if view == "Console":
            page.get_by_label("Type").select_option("optimize")
        page.get_by_label(label).press_sequentially(text)
        lose_the_next_reply(page, "**/*?wait_s=0")
        page.keyboard.press("Control+Enter")
        expect(page.get_by_text("It may have arrived")).to_be_visible()
        page.reload()
        expect(page.get_by_label(label)).to_have_value(text)
        with page.expect_response("**/*?wait_s=0"):
            page.get_by_label(label).press("Control+Enter")
    expect(page.get_by_label("The message")).to_have_value("")
    page.reload()
    expect(page.get_by_role("article")).to_have_count(1)
    assert [order["source"] for order in orders(api)] == ["x = 1", "y"]


def test_a_failed_run_is_edited_and_retried_with_its_options(page, expect, api, bus):
    run = api.client.optimize("x = (", filename="mine.py", set={"shape": [2, 3]}, tf32=True, budget={"usd": 2})
    answer(api, bus, run.id, "error", {"kind": "InputError", "message": "a syntax error"})
    visit(page, api, "Runs")
    page.get_by_role("link", name="mine.py").click()
    page.get_by_role("button", name="Edit and retry").click()
    expect(page.get_by_label("The problem's code")).to_be_focused()
    page.keyboard.press("Control+End")
    page.keyboard.type(")")
    optimise(page, expect)
    failed, retried = orders(api)
    assert retried == failed | {"source": "x = ()", "set": {"shape": "[2, 3]"}}


def test_verdicts_and_messages_show_their_real_state(page, expect, api, bus):
    names = ("cancelled", "undecided", "failed")
    ids = [api.client.verify("p", "k", kernel_filename=f"{name}.py").id for name in names]
    for message_id, kind in zip(ids[1:], ("UndecidedError", "InputError"), strict=True):
        answer(api, bus, message_id, "error", Failure(kind=kind, message="why").model_dump())
    visit(page, api, "Judge")
    page.get_by_role("button", name="cancelled.py").click()
    expect(page.get_by_role("dialog")).to_contain_text("verifier has no replica")
    api.client.cancel(ids[0])
    expect(page.get_by_role("dialog").locator(".pill")).to_have_text("cancelled")
    page.keyboard.press("Escape")
    expect(page.locator("td .pill")).to_have_text(list(reversed(names)))

    page.get_by_role("link", name="Console").click()
    with page.expect_response("**/*?wait_s=0") as sent:
        page.get_by_label("The message").press_sequentially("hello")
        page.keyboard.press("Control+Enter")
    expect(page.get_by_role("article")).to_contain_text("planner has no replica")
    ask_approval(bus, "push", message=(sent_id := sent.value.json()["id"]))
    expect(page.get_by_role("button", name="Deny")).to_be_visible()
    answer(api, bus, sent_id, "result", {"finding": "rejected", "diagnosis": "failed the values gate"})
    expect(page.locator("article .pill.bad")).to_have_text("rejected")


@NEEDS_MODELS
def test_a_cancelled_search_keeps_its_verified_kernel_and_nothing_else(
    page, expect, api, models, runner, monkeypatch, tmp_path
):
    remember_jobs(runner, monkeypatch)
    script_timing(runner, monkeypatch, by_sleeps)
    over = threading.Event()
    prompts = team(models, improve=[lambda _: over.wait(120) and Say("STOP: Too late.")])
    api.staff(ready_llms({"ladder": "anthropic", "model": "m"}))
    run = api.client.optimize(RUNNING_MAX)
    try:
        eventually(lambda: prompts["improve"], 200)
        visit(page, api, "Runs")
        page.get_by_role("link", name="problem.py").click()
        page.get_by_role("button", name="Cancel the run").dblclick()
        expect(page.get_by_role("heading", level=1)).to_have_text("problem.py cancelled")
    finally:
        over.set()
    expect(page.locator(".attempt")).to_have_text([re.compile(r"1\.1writekept"), "1.2improveunfinished"])
    assert saved(page, "Download kernel.py", tmp_path).read_text() == api.client.download(run.id, "kernel.py").text
    receipt = json.loads(saved(page, "receipt.json", tmp_path).read_text())
    assert (receipt["author"], all(gate["passed"] for gate in receipt["gates"])) == ("model", True)
    # A verdict that no runner has attested is worth nothing.
    monkeypatch.setattr(Presence, "is_attested", lambda *_: False)
    view = api.client.view_run(run.id)
    assert (view.kernel, [attempt.is_kept for attempt in view.attempts]) == (None, [False, False])


def test_a_kernel_for_training_is_asked_for_and_its_memory_is_shown(page, expect, api, bus):
    visit(page, api, "Runs")
    page.get_by_label("The problem's code").fill("mine = 1")
    page.locator("summary").click()
    page.get_by_label("For training").check()
    optimise(page, expect)
    assert orders(api)[0]["backward"] is True

    page.get_by_role("navigation", name="Views").get_by_role("link", name="Judge").click()
    page.get_by_label("The problem's code").fill("p")
    page.get_by_label("The kernel's code").fill("k")
    page.locator("summary").click()
    page.get_by_label("For training").check()
    with page.expect_response("**/verdicts?wait_s=0") as sent:
        page.get_by_role("button", name="Judge").click()
    assert sent.value.request.post_data_json["backward"] is True
    stored = json.loads((STORED / "v1/receipt.json").read_text())
    verdict = Verdict.model_validate(stored | {"accepted": True, "backward": True, "timing": with_memory(timing(2))})
    review = {"finding": "faster", "verdict": verdict.model_dump(mode="json")}
    answer(api, bus, sent.value.json()["id"], "result", review)
    page.reload()
    page.get_by_role("button", name="kernel.py").click()
    expect(page.get_by_role("dialog")).to_contain_text("forward and backward")
    expect(page.get_by_role("row", name="kernel 1.5 MB 0 bytes")).to_be_visible()
    expect(page.get_by_role("row", name="eager 8 MB 2 kB")).to_be_visible()


def test_a_run_starts_from_an_uploaded_kernel_and_shows_its_tool_calls_and_cost_within_a_step(
    page, expect, api, tmp_path
):
    (tmp_path / "mine.py").write_text(ZEROS, encoding="utf-8-sig", newline="\r\n")
    visit(page, api, "Runs")
    page.get_by_label("The problem's code").fill("x = 1")
    page.locator("summary").click()
    page.get_by_label("Tool calls an attempt").fill("0")
    page.locator("details input[type=file]").set_input_files(tmp_path / "mine.py")
    expect(page.locator("summary")).to_contain_text("--max-tool-calls 0  --from mine.py")
    page.get_by_role("button", name="Optimise").click()
    expect(page.get_by_role("button", name="Cancel the run")).to_be_visible()
    assert orders(api) == [
        {"source": "x = 1", "budget": {"tool_calls": 0}, "kernel": ZEROS, "kernel_filename": "mine.py"}
    ]

    (run,) = api.client.list_runs().items
    store, task = RunStore(api.producer), {"allowance": {"step": "a.write.1.1"}}
    names = {"id": f"{run.id}.write.1.1.kernel-gen", "sender": "orchestrator", "recipient": "kernel-gen"}
    store.save(run, step := Envelope(trace_id=run.id, payload_type="write", payload=task, **names))
    old, new = '  puts("<u>\\n");\n  x++;', "  // none"
    edit = ToolUse(tool="edit", duration_s=0, arguments=json.dumps({"old": old, "new": new}), result="Draft 2.")
    use = LlmUse(
        step="a.write.1.1.0", provider="p", model="m", duration_s=1, usage={"input_tokens": 900}, cost_usd=0.25
    )
    for count, spent in ((1, "$0.2500"), (2, "$0.5000")):
        store.save(run, step.reply("model", use))
        store.save(run, step.reply("tool", edit))
        expect(page.locator(".stat", has_text="Cost so far")).to_contain_text(spent)
        expect(page.locator("details.call")).to_have_count(count)
        page.locator("details.call summary").last.click()
    expect(page.get_by_label("old of call 1")).to_be_visible()
    assert page.get_by_label("old of call 1").text_content() == f"{old}\n"
    expect(page.get_by_label("Result of call 2")).to_have_text("Draft 2.")
