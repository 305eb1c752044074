"""The dashboard in real Chromium."""

import json
import runpy

import pytest
import torch

from agent_runtime.bus.journal import Journal, LogLine
from agent_runtime.contracts.messages import Limits
from agent_runtime.core.loop.readiness import ready_llms
from orchestrator.fleet.store import FleetStore, Notes
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.integration.test_up import parts_of, up
from tests.support.browsing import ask_approval, bury, paste, press, saved
from tests.support.generating import problem
from tests.support.model_server import Say
from tests.support.searching import RUNNING_MAX, SLOW, block, by_sleeps, code, remember_jobs, team, tune_one_schedule
from tests.support.servers import eventually
from tests.support.timings import BUSY, script_timing, timing, with_memory

pytestmark = [pytest.mark.web, pytest.mark.needs("chromium", "playwright")]
MARKUP = "</script><img src=x onerror=alert(1)><u>{}</u>"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    data = tmp_path_factory.mktemp("stack")
    with up(data) as process:
        process.data = data
        yield process


def is_narrow_enough(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_problem_is_uploaded_watched_and_its_kernel_downloaded(page, expect, stack, tmp_path):
    page.goto(stack.link)
    page.get_by_role("link", name="Runs", exact=True).click()
    assert "token" not in page.url
    expect(page.get_by_text("No runs yet")).to_be_visible()
    page.get_by_label("Start from an example").select_option("softmax_any_length.py")
    assert "@hint" in page.get_by_label("The problem's code").input_value()
    (tmp_path / "chain.py").write_text(SLOW_IN_EAGER, encoding="utf-16")
    page.locator("input[type=file]").first.set_input_files(tmp_path / "chain.py")
    expect(page.get_by_text("chain.py is not UTF-8")).to_be_visible()
    (tmp_path / "chain.py").write_text(SLOW_IN_EAGER, encoding="utf-8-sig", newline="\r\n")
    page.locator("input[type=file]").first.set_input_files(tmp_path / "chain.py")
    expect(page.get_by_label("The problem's code")).to_have_value(SLOW_IN_EAGER)
    page.get_by_role("button", name="Optimise").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("chain.py running")
    expect(page.get_by_role("heading", level=1)).not_to_have_text("chain.py running")
    assert page.get_by_role("heading", level=1).text_content() == "chain.py kernel", page.locator(
        ".lead"
    ).text_content()
    kernel = runpy.run_path(str(saved(page, "Download kernel.py", tmp_path)))
    torch.testing.assert_close(kernel["ModelNew"]()(x := torch.randn(4, 33)), kernel["Model"]()(x))
    receipt = json.loads(saved(page, "receipt.json", tmp_path).read_text())
    expect(page.get_by_role("img", name="passed")).to_have_count(len(receipt["gates"]))
    assert page.locator(".plot circle").count() == (0 if receipt["timing"]["contention"] else 2 + 3)

    report = saved(page, "report.html", tmp_path)
    page.context.set_offline(True)
    page.goto(report.as_uri())
    page.get_by_role("tab", name="kernel.py").click()
    assert (
        page.get_by_label("kernel.py", exact=True).locator("code").text_content()
        == (tmp_path / "kernel.py").read_text()
    )


@pytest.mark.parametrize(
    ("measured", "shown", "hidden"),
    [
        (timing(228, contention=BUSY), "Inconclusive", "228"),
        (timing((2.54, 0.82, 16.88)), "Inconclusive", "2.54"),
        (timing(70, wobble=1.23), "≥ 55", "70.0"),
    ],
    ids=["busy", "wide", "unsteady"],
)
def test_a_report_shows_only_the_figure_that_holds(page, cli, runner, monkeypatch, tmp_path, measured, shown, hidden):
    remember_jobs(runner, monkeypatch, repeats_too=True)
    script_timing(runner, monkeypatch, lambda _: measured)
    (tmp_path / "p.py").write_text(SLOW_IN_EAGER)
    cli("optimize", "p.py", "--out", "o", "--airgap", "--dsl", "cpp")
    page.goto((tmp_path / "o/report.html").as_uri())
    headline = page.locator(".stats").text_content()
    assert shown in headline and f"{hidden}\N{MULTIPLICATION SIGN}" not in page.locator("main").text_content()


def test_a_report_gives_its_conditions_and_offers_no_reference_as_a_kernel(
    page, expect, cli, runner, monkeypatch, tmp_path
):
    remember_jobs(runner, monkeypatch)
    slow = timing(0.5)
    script_timing(
        runner, monkeypatch, lambda _: slow.model_copy(update={"others": {"max-autotune": slow.baselines["eager"]}})
    )
    source = "import torch\nn = 9\nclass Model(torch.nn.Module):\n    def forward(self, x):\n        return x + 1\n"
    (tmp_path / "p.py").write_text(f"{source}def get_inputs():\n    return [torch.randn(n)]\n")
    flags = ("--eval", "--tf32", "--set", "n=16", "--max-autotune")
    cli("optimize", "p.py", "--out", "o", "--airgap", "--dsl", "cpp", *flags)
    page.goto((tmp_path / "o/report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text("p.py unchanged")
    shown = page.locator(".condition").all_text_contents()
    assert shown == ["eval mode", "TF32 allowed", "sizes changed: n=16", "max-autotune timed too"]
    expect(page.get_by_role("cell", name="max-autotune")).to_be_visible()
    assert page.get_by_text("kernel.py").count() == page.get_by_text("kept", exact=True).count() == 0

    verdict = {"accepted": False, "undecided": "nothing can run it", "evidence": "compiled", "timing": None}
    verify = runner.verify
    monkeypatch.setattr(runner, "verify", lambda job: verify(job).model_copy(update=verdict))
    cli("optimize", "p.py", "--out", "o", "--airgap", "--dsl", "cpp", "--fresh", *flags)
    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("p.py unverified")
    expect(page.get_by_role("button", name="Download the unverified kernel.py")).to_be_visible()
    assert page.locator(".pill.good").count() == 0


def test_a_killed_agent_turns_unhealthy_and_recovers_and_a_lost_server_is_announced(page, expect, stack):
    page.goto(stack.link)
    health, row = page.locator("#health"), page.get_by_role("row").filter(has_text="kernels-designer-1")
    expect(health).to_have_text("Healthy")
    (reconciler,), (designer,) = (parts_of(stack.data, name) for name in ("fleet.serve", "kernels-designer-1"))
    reconciler.suspend()  # Or the replica may be back between two of the page's updates.
    try:
        designer.kill()
        expect(row.locator(".pill")).to_have_text("error")
        expect(health).to_have_text("Not healthy")
    finally:
        reconciler.resume()
    expect(health).to_have_text("Healthy")
    expect(row).to_contain_text("Last error")
    row.get_by_role("button", name="Log").click()
    expect(page.get_by_role("dialog")).to_contain_text("reconciler: started")
    page.keyboard.press("Escape")

    parts_of(stack.data, "orchestrator.serve")[0].kill()
    expect(page.get_by_role("alert").filter(has_text="connection to the server is lost")).to_be_visible()
    expect(health).to_have_text("Healthy")
    expect(page.locator("#lost")).to_be_hidden()


def test_logging_in_and_changing_the_fleet_need_only_a_keyboard(page, expect, stack):
    page.goto(stack.link.partition("#")[0])
    expect(page.get_by_label("Token")).to_be_focused()
    assert "kernels" not in page.content()
    page.keyboard.type("wrong\n")
    expect(page.get_by_text("That token is wrong.")).to_be_visible()
    page.keyboard.press("Control+a")
    page.keyboard.type(stack.link + "\n")
    expect(page.get_by_text("Team kernels")).to_be_visible()
    press(page, "New deployment")
    for key in ("v", "Tab", "Tab", *"kernels", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text("exists already")
    page.keyboard.type("2\n")
    group = page.get_by_label("Team kernels2")
    for button, shown in (
        (None, "1 of 1 ready"),
        ("Scale up", "2 of 2 ready"),
        ("Stop", "0 of 0 ready"),
        ("Start", "2 of 2 ready"),
    ):
        if button:
            press(page, f"{button} kernels2-verifier")
        expect(group).to_contain_text(shown)
    expect(page.get_by_label("Stop kernels2-verifier", exact=True)).to_be_focused()
    press(page, "Edit kernels2-verifier")
    page.keyboard.press("Control+a")
    page.keyboard.type("1\n")
    expect(group).to_contain_text("scales 1 to 2")
    press(page, "Delete kernels2-verifier")
    press(page, "Delete")
    expect(group).to_have_count(0)


@pytest.mark.needs("anthropic", "autogen_agentchat", "jinja2")
def test_markup_stays_text_in_every_view_and_every_view_fits_a_phone(
    page, expect, api, bus, models, runner, monkeypatch, tmp_path
):
    def shows(*fields):
        for field in fields:
            expect(page.locator("body")).to_contain_text(MARKUP.format(field))
        assert page.locator("u, main img, dialog img").count() == 0 and is_narrow_enough(page)

    mark = MARKUP.format
    remember_jobs(runner, monkeypatch)
    script_timing(runner, monkeypatch, by_sleeps)
    wrong = block(f"# {mark('code')}\n" + code().replace("pass", f"raise ValueError({mark('gate')!r})"))
    scripts = {
        "propose": [Say(f"OUTLOOK: {mark('outlook')}\nIDEA: {mark('idea')}\n{mark('reason')}")],
        "chat": [Say(mark("reply"))],
    }
    team(
        models,
        **scripts,
        sketch=[Say(mark("sketch"))],
        write=[wrong],
        repair=[SLOW],
        diagnose=[Say(f"CAUSE: {mark('advice')}")],
    )
    api.client.create_deployment("planner", team="a")
    api.staff(ready_llms({"ladder": "anthropic", "model": mark("model"), "budget.attempts": 2}))
    run = api.client.optimize(f"# {mark('source')}\n{RUNNING_MAX}", filename=mark("name"), dsl="cpp")
    api.client.wait(
        api.client.verify("def (", "x", problem_filename=mark("problem"), kernel_filename=mark("kernel")), check=False
    )
    store = FleetStore(api.producer)
    store.set_fault(mark("fault"))
    store.note("a-planner-1", Notes(last_error=mark("error")))
    Journal(api.producer.connection).write_log("a-planner-1", [LogLine(level="info", text=mark("log"))])
    bury(bus, mark("id"), payload_type=mark("type"), payload={"message": mark("content")})
    ask_approval(
        bus, "x", agent=mark("agent"), tool=mark("tool"), arguments={mark("key"): mark("value")}, reason=mark("why")
    )
    api.client.wait(run)

    page.set_viewport_size({"width": 375, "height": 800})
    page.goto(api.link)
    shows("fault", "error", "id", "type", "content", "agent", "tool", "key", "value", "why", "name")
    page.get_by_label("Log of a-planner-1").click()
    shows("log")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Deny").click()
    eventually(lambda: not api.client.list_approvals().total)
    page.get_by_role("link", name="Console").click()
    page.locator("select[name=to]").select_option("designer")
    page.get_by_label("The message").focus()
    paste(page, mark("message"))
    page.get_by_role("button", name="Send").click()
    shows("message", "reply")
    page.get_by_role("link", name="Runs", exact=True).click()
    shows("name", "problem", "kernel")
    page.get_by_role("link", name="Judge", exact=True).click()
    shows("problem", "kernel")
    page.go_back()
    page.get_by_role("link", name=mark("name")).click()
    shows("name", "outlook", "idea", "model")
    for address in (page.url, saved(page, "report.html", tmp_path).as_uri()):
        page.goto(address)
        page.get_by_role("button", name="1.1").click()
        for tab, fields in (
            ("Gates", ["gate", "advice"]),
            ("Sketch", ["sketch", "reason"]),
            ("Code", ["code"]),
            ("Problem", ["source"]),
            ("Cost", ["model"]),
        ):
            page.get_by_role("tab", name=tab).click()
            shows(*fields)
        page.get_by_role("button", name="1.2").click()
        page.get_by_role("tab", name="Code").press("ArrowRight")
        expect(page.locator(".line.removed").first).to_contain_text(mark("code"))


def test_a_view_that_cannot_update_says_so(page, expect, api):
    page.goto(api.link)
    expect(page.get_by_text("The fleet is empty")).to_be_visible()
    api.producer.set_limits(Limits(requests_per_minute=1))
    expect(page.locator("#lost")).to_contain_text("not being updated: over the limit")


def test_a_report_on_a_kernel_that_trains_gives_its_memory(page, expect, cli, runner, monkeypatch, tmp_path):
    remember_jobs(runner, monkeypatch)
    tune_one_schedule(runner, monkeypatch)
    script_timing(runner, monkeypatch, lambda _: with_memory(timing(2)))
    (tmp_path / "p.py").write_text(problem("x: return F.dropout(x.sin(), 0.25) * x", "torch.randn(8, 33)"))
    receipt = cli("optimize", "p.py", "--out", "o", "--airgap", "--dsl", "cpp", "--backward", "--json").json
    assert (receipt["outcome"], receipt["backward"]) == ("kernel", True), receipt
    page.goto((tmp_path / "o/report.html").as_uri())
    expect(page.locator(".condition")).to_have_text(["forward and backward"])
    expect(page.locator(".stats")).to_contain_text("eager takes 8 MB")
    expect(page.get_by_role("row", name="kernel 1.5 MB 0 bytes")).to_be_visible()
    expect(page.get_by_text("Fusewright's counter-based generator")).to_be_visible()
