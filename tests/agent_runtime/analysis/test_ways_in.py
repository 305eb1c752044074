"""Analysis from the command line, Python, the bus, MCP and the planner, and on traces that torch itself writes."""

import base64
import gzip
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fusewright
from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.builtin import AGENTS
from agent_runtime.contracts.envelope import Envelope
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.service.serve import agent_worker
from fusewright import analysts
from fusewright.cli import main
from tests.conftest import Done
from tests.fusewright.mcp.test_server import in_process, session
from tests.integration.test_compatibility import holds
from tests.support import profiles
from tests.support.model_server import Fail, Say
from tests.support.paths import ROOT, STORED
from tests.support.profiles import gpu_run
from tests.support.servers import served

BEFORE, AFTER = gpu_run().text, gpu_run(add_us=115).text
needs_models = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """In a folder with two runs. Unlike `cli`, it starts no runner."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    for name, text in (("before.json", BEFORE), ("after.json", AFTER), ("smi.csv", profiles.smi_csv())):
        Path(name).write_text(text)
    return lambda *words: Done(main(["analyze", *map(str, words)]), *capsys.readouterr())


@pytest.fixture
def planner(bus):
    bus.start_bridge()
    bus.start(agent_worker(bus.connect("agent"), "a-planner-1", AGENTS["planner"], True, 8))


def recorded(step, **options):
    with torch.no_grad(), profile(activities=[ProfilerActivity.CPU], **options) as profiler:
        for _ in range(3):
            step()
            profiler.step()
    return profiler


def test_a_real_trace_gives_each_operators_calls_and_work(tmp_path):
    layer, x = torch.nn.Linear(256, 128), torch.randn(64, 256)
    filters, image = torch.nn.Conv2d(4, 8, 3, stride=2, padding=1), torch.randn(2, 4, 16, 16)
    options = {"record_shapes": True, "profile_memory": True, "with_stack": True}
    recorded(lambda: (layer(x).tanh(), filters(image)), **options).export_chrome_trace(str(tmp_path / "t.json.gz"))
    digest = fusewright.read_profile(tmp_path / "t.json.gz")
    found = {k.name: (k.kind, k.calls, k.flops, k.bytes) for k in digest.kernels if k.kind != "overhead"}
    assert found == {
        "aten::addmm": ("gemm", 3, 2 * 64 * 256 * 128, 4 * (64 * 256 + 256 * 128 + 64 * 128)),
        "aten::tanh": ("elementwise", 3, None, 2 * 4 * 64 * 128),
        "aten::convolution": ("convolution", 3, 2 * (2 * 8 * 8 * 8) * 36, 4 * (2048 + 288 + 8 + 1024)),
    }
    line = digest.timeline
    assert (digest.device.vendor, line.has_stacks, line.allocations.peak_bytes >= 4 * 64 * 128) == ("cpu", True, True)


@pytest.mark.filterwarnings("ignore:.*Profiler")
def test_a_live_profiler_shows_its_steps_and_attention_that_is_written_out():
    q = torch.randn(2, 32, 16)
    profiler = recorded(
        lambda: (q @ q.mT * 0.25).softmax(-1) @ q, schedule=lambda _: torch.profiler.ProfilerAction.RECORD
    )
    digest = fusewright.read_profile(profiler)
    (chain,) = digest.timeline.attention
    assert (chain.names, chain.runs) == (("aten::bmm", "aten::mul", "aten::softmax", "aten::bmm"), 3)
    assert (digest.timeline.steps, fusewright.compare(digest, digest).verdict) == (3, "neutral")
    assert "operand shapes" in [lack.what for lack in analysts.compute(digest).missing]


def test_the_command_leads_with_the_bottleneck_and_its_json_is_pythons_answer(command):
    done = command("after.json", "smi.csv")
    assert (done.code, done.out.splitlines()[2][:15]) == (0, "GEMM-bound: 78%")
    assert all(words in done.out for words in ("Hot kernels", "thermal throttling", "What to change", "ncu --set full"))
    assert command("after.json", "--json").json == fusewright.analyze("after.json").model_dump(mode="json")
    assert "export_chrome_trace" in command().out


@pytest.mark.parametrize("name", ANALYSTS)
def test_each_agent_answers_alone_and_alike_in_the_command_and_in_python(command, name):
    answer = getattr(analysts, name)("after.json", baseline="before.json")
    words = ("after.json", "--baseline", "before.json", "--agent", name)
    assert ANALYSTS[name].gives.model_validate(command(*words, "--json").json) == answer
    done = command(*words)
    headline = answer.narration if name == "analyst" else answer
    assert done.code == 0 and headline.summary and headline.summary[:20] in done.out


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ("before.json after.json", 0, "Regressed: vectorized_elementwise_kernel<CUDAFunctor_add> (+15%)"),
        ("before.json after.json --fail-on-regression", 1, "Regressed"),
        ("--diff after.json before.json --fail-on-regression", 0, "Improved"),
        ("--diff before.json before.json --fail-on-regression", 0, "Neutral"),
        ("smi.csv --baseline before.json --fail-on-regression", 3, "Undecided"),
        ("before.json after.json --agent memory --fail-on-regression", 2, "memory does not compare"),
        ("after.json --fail-on-regression", 2, "needs two runs"),
        ("--diff after.json", 2, "--diff takes two"),
        ("after.json --save-digest after.json", 2, "would overwrite"),
        ("absent.json", 2, "cannot read absent.json"),
    ],
)
def test_the_exit_code_tells_the_outcome(command, words, code, said):
    done = command(*words.split())
    assert (done.code, said in done.out + done.err, Path("after.json").read_text()) == (code, True, AFTER)


def test_a_saved_digest_stands_for_its_files(command):
    direct = command("after.json", "smi.csv", "--save-digest", "kept/digest.json", "--json").json
    assert command("kept/digest.json", "--json").json == direct


def test_a_stored_digest_opens_whole():
    """It is of a trace, counters, a log, source and a receipt."""
    digest = fusewright.read_profile(path := STORED / "analysis-v1/digest.json")
    assert holds(digest.model_dump(mode="json"), json.loads(path.read_text()))
    assert all((digest.timeline, digest.kernels[0].counters, digest.monitored, digest.code, digest.judged))
    assert (fusewright.analyze(digest).bottleneck, fusewright.compare(digest, path).verdict) == ("gemm", "neutral")


def test_every_agent_answers_on_the_bus_as_it_does_in_python(bus, planner):
    packed = base64.b64encode(gzip.compress(BEFORE.encode())).decode()
    inquiry = {"files": [{"name": "the bytes", "text": AFTER}], "baseline": [{"name": "the bytes", "base64": packed}]}
    for name, analyst in ANALYSTS.items():
        answer = analyst.gives.model_validate(bus.ask(name, "analyze", inquiry)["payload"])
        assert answer == getattr(analysts, name)(AFTER.encode(), baseline=BEFORE.encode())


def test_the_bus_opens_no_path_and_unpacks_only_so_much(bus, planner, tmp_path, monkeypatch):
    (path := tmp_path / "trace.json").write_text(AFTER)
    refusal = bus.publish("analyst", {"payload_type": "analyze", "payload": {"files": [{"path": str(path)}]}})
    assert (refusal["payload_type"], "opens no path" in refusal["payload"]["message"]) == ("error", True)
    monkeypatch.setattr("agent_runtime.analysis.cases.MOST_UNPACKED_BYTES", 1000)
    for file, cause in (
        (str(path), "agents open no files"),
        ({"base64": "H4sIA"}, "cut off or damaged"),
        ({"base64": base64.b64encode(gzip.compress(AFTER.encode())).decode()}, "--save-digest"),
    ):
        assert cause in bus.ask("memory", "analyze", {"files": [file]})["payload"]["message"]


@pytest.mark.needs("mcp")
def test_mcp_offers_every_agent_as_a_tool_that_only_reads(tmp_path):
    (path := tmp_path / "trace.json").write_text(AFTER)

    async def work(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert all(tools[name].annotations.read_only_hint and tools[name].output_schema for name in ANALYSTS)
        for arguments, cause in (
            ({"files": [{"path": str(path)}]}, "opens no path"),
            ({"files": [str(path)]}, "agents open no files"),
            ({"files": [AFTER], "explain": True}, "--allow-run"),
        ):
            refusal = await client.call_tool("analyst", arguments)
            assert refusal.is_error and cause in refusal.content[0].text
        inquiry = {"files": [{"text": AFTER}], "baseline": [{"text": BEFORE}]}
        return [(await client.call_tool(name, inquiry)).structured_content for name in ("analysis", "diff")]

    analysis, comparison = session(in_process(), work)
    assert (analysis["bottleneck"], comparison["verdict"]) == ("gemm", "regressed")


@needs_models
def test_the_planners_model_is_told_what_the_specialists_find(models):
    events = map(json.loads, (STORED / "v1/run/trace.jsonl").read_text().splitlines())
    situation = {
        "inspection": next(event["payload"]["inspection"] for event in events if "inspection" in event["payload"]),
        "timing": json.loads((STORED / "search/receipt.json").read_text())["timing"],
        "generator_said": "It made a kernel.",
        "generated": profiles.CUDA,
    }
    task = {"allowance": {"step": "propose", "tokens": 1e6, "seconds": 60}, "situation": situation}
    message = Envelope(trace_id="t", sender="user", recipient="planner", payload_type="propose", payload=task)
    models.script.append(Say("IDEA: Coalesce\nThe loads are strided."))
    heard = []
    reply = AGENTS["planner"].answer(message, {}, heard.append, ready_llms())
    assert reply.payload["ideas"][0]["title"] == "Coalesce"
    prompt = json.dumps(models.seen[0])
    assert "memory, misses: its kernel, line 7" in prompt and "Coalesce the global accesses" in prompt
    assert "a float64 literal" in prompt and "Keep the arithmetic in float32" not in prompt
    assert {event.payload.get("tool") for event in heard} >= {"ask_compute", "ask_memory", "ask_latency", "roofline"}


@needs_models
def test_a_model_is_asked_only_with_explain_and_adds_only_words(command, models):
    plain = command("after.json", "--json").json
    assert models.seen == []
    models.script += [Say("The product takes 78% of the time.")] * 2
    assert command("after.json", "--explain", "--json").json == plain | {"explanation": models.script[0].text}
    assert "The product takes 78%" in command("after.json", "--explain").out


@needs_models
@pytest.mark.parametrize(
    ("turn", "cause"), [(Say("It will be 41.7x faster."), "not among the findings: 41.7"), (Fail(401, "no"), "bad key")]
)
def test_an_invented_figure_or_a_failing_model_leaves_the_findings_and_a_note(models, turn, cause):
    models.answer = lambda _: turn
    report = fusewright.analyze(AFTER.encode(), explain=True)
    assert (report.bottleneck, report.explanation, cause in report.notes[0]) == ("gemm", "", True), report.notes


@needs_models
def test_a_model_routes_only_what_fits_no_rule(models):
    models.script += [Say("analyse"), Say("Products."), Say("Products.")]
    reports = [fusewright.analyze(AFTER.encode(), question=text, explain=True) for text in ("¿Y el tiempo?", "Fix it")]
    assert [(one.route, "a model" in one.routed_by) for one in reports] == [("analyse", True), ("recommend", False)]


def test_explain_with_no_model_says_so():
    assert "no model is set up" in fusewright.analyze(AFTER.encode(), explain=True).notes[0]


def test_the_examples_in_the_docs_run(command, bus, planner, monkeypatch, capsys):
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", (ROOT / "docs/analysis.md").read_text())
    (_, python), (_, shell), (_, on_a_stack) = blocks
    exec(python, names := {})
    assert ("aten::addmm", 10) in [(hot.name, hot.calls) for hot in names["report"].analysis.hot]
    for line in shell.splitlines():
        done = command(*shlex.split(line, comments=True)[2:])
        assert done.code == ("--fail-on-regression" in line and "Regressed" in done.out), done
    with served(bus, None) as server:
        monkeypatch.setenv("FUSEWRIGHT_URL", server.link)
        exec(on_a_stack, names)
    assert capsys.readouterr().out.strip() == names["report"].bottleneck
