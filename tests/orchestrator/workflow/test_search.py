"""The models' loop from the command line: real SDKs, a scripted server, and the real gates."""

import io
import json
import runpy
import sys
import threading

import pytest
import torch

import fusewright
from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.core.cards import prompts_folder
from tests.integration.test_optimize import SLOW_IN_EAGER
from tests.support.generating import problem
from tests.support.model_server import CACHED, FRESH, PROVIDERS, WRITTEN, Fail, Say
from tests.support.searching import (
    FAST,
    RUNNING_MAX,
    SLOW,
    WRONG,
    block,
    by_sleeps,
    code,
    remember_jobs,
    skip_timing,
    team,
    trace,
    tree,
    tune_one_schedule,
)
from tests.support.timings import BUSY, script_timing, timing

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2")
each_provider = pytest.mark.parametrize("provider", PROVIDERS)
TWO_IDEAS = [Say("IDEA: First\nA.\nIDEA: Second\nB."), Say("STOP: Enough.")]
NO_KEY = Fail(401, {"message": "invalid key first-secret second-secret"})


@pytest.fixture
def real_repeats():
    """A test that asks for this has a repeated verdict made afresh, and every schedule tuned."""


@pytest.fixture
def optimize(cli, models, runner, monkeypatch, tmp_path, request):
    is_quick = "real_repeats" not in request.fixturenames
    remember_jobs(runner, monkeypatch, repeats_too=is_quick)
    if is_quick:
        tune_one_schedule(runner, monkeypatch)
    script_timing(runner, monkeypatch, by_sleeps)

    def call(*flags, source=RUNNING_MAX):
        (tmp_path / "p.py").write_text(source)
        return cli("optimize", "p.py", "--out", "o", "--dsl", "cpp", "--json", *flags)

    return call


@pytest.fixture
def untimed(optimize, runner, monkeypatch):
    skip_timing(runner, monkeypatch)


@each_provider
def test_a_wrong_kernel_is_diagnosed_repaired_and_made_faster(optimize, real_repeats, models, tmp_path, provider):
    reading = Say(calls=(("read_skill", '{"name": "reductions"}'),))
    prompts = team(models, sketch=[reading, Say("Scan each row.")], write=[WRONG], repair=[SLOW], improve=[FAST])
    done = optimize("--provider", provider, "--attempts", 3, "--stream" if provider == "openai" else "--no-stream")
    receipt = done.json
    assert tree(receipt) == [
        ("1.1", "write", None, False),
        ("1.2", "repair", "1.1", True),
        ("1.3", "improve", "1.2", True),
    ]
    assert (done.code, receipt["outcome"], receipt["author"], receipt["search"]["winner"]) == (
        0,
        "kernel",
        "model",
        "1.3",
    )
    assert all(
        text in prompts["repair"][0] for text in ("failed the values gate", "best starts at 0", "float best = 0")
    )
    assert "Column means" not in prompts["sketch"][0] and "Column means" in prompts["write"][0]
    assert "import triton" not in prompts["write"][0] and "vector registers" in prompts["sketch"][0]
    events = trace(tmp_path / "home")
    verdicts = [e["payload"]["verdict"] for e in events if "verdict" in e["payload"]]
    first, again = (verdict for verdict in verdicts if verdict["kernel_sha256"] == receipt["kernel_sha256"])
    assert first["seed"] != again["seed"] == receipt["seed"]
    assert [e["payload"]["tool"] for e in events if e["sender"] == "designer" and "tool" in e["payload"]] == [
        "read_skill"
    ]
    assert (len(receipt["cost"]["calls"]), receipt["cost"]["tokens"]) == (7, 7 * (FRESH + CACHED + WRITTEN))

    kernel = runpy.run_path(str(tmp_path / "o/kernel.py"))
    x = torch.randn(9, 33)
    assert kernel["ModelNew"]()(x).equal(x.cummax(-1).values)
    for other in (x.double(), x[:, :20], torch.randn(33, 9).t()):
        with pytest.raises(RuntimeError, match="falling back is off"):
            kernel["ModelNew"]()(other)


@each_provider
@pytest.mark.parametrize(
    "bad",
    [
        Say("I would use a scan."),
        Say(""),
        Say("```python\nclass ModelNew(", stop="length"),
        Say("```python\nclass Mo", breaks="early"),
        Say("```python\nclass Mo", breaks="abruptly"),
        Say(calls=(("read_skill", '{"skill": 7}'), ("run_shell", "{}"))),
        Fail(400, {"message": "prompt is too long: exceeds the context window"}),
        Fail(400, {"message": "this model does not support tools"}),
        Fail(429, {"message": "Slow down"}),
        Fail(500, "<html>Oops"),
    ],
    ids=[
        "no code",
        "empty",
        "too long",
        "cut early",
        "cut abruptly",
        "bad calls",
        "overflow",
        "no tools",
        "429",
        "500",
    ],
)
def test_one_bad_reply_costs_a_call_and_not_the_attempt(optimize, models, provider, bad):
    prompts = team(models, write=[bad, FAST])
    done = optimize("--provider", provider, "--attempts", 1, "--stream")
    assert (done.code, tree(done.json)) == (0, [("1.1", "write", None, True)])
    first, second = prompts["write"]
    assert len(done.json["cost"]["calls"]) == 4
    if "context" in str(bad):
        assert len(second) < len(first) - 1000


@each_provider
@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (Say("Prose."), "no complete python block"),
        (block("class ModelNew(:\n"), "syntax error"),
        (block(code(start="nought")), "in `float best = nought;`"),
    ],
    ids=["no code", "bad Python", "bad C++"],
)
def test_a_model_that_keeps_failing_is_reported_with_its_cost(optimize, models, tmp_path, provider, bad, told):
    team(models, write=[bad])
    done = optimize("--provider", provider, "--attempts", 1)
    assert (done.code, told in done.err, "model calls" in done.err) == (1, True, True)
    receipt = json.loads((tmp_path / "o/receipt.json").read_text())
    assert receipt["cost"]["calls"] and receipt["cost"] == done.json["cost"]
    assert (receipt["outcome"], receipt["kernel_sha256"], (tmp_path / "o/kernel.py").exists()) == ("failed", "", False)


@pytest.mark.parametrize(
    ("bad", "told", "calls"),
    [
        (
            Say(stop="refusal", refusal={"category": "cyber", "explanation": "Not this."}),
            "Not this. (category: cyber)",
            1,
        ),
        (Say("Too late.", thinks=500_000), "on thinking at low effort", 2),
    ],
    ids=["refusal", "only thinking"],
)
def test_what_must_not_be_asked_again_ends_the_search(optimize, models, bad, told, calls):
    prompts = team(models, write=[bad])
    done = optimize("--attempts", 4)
    assert (done.code, told in done.json["error"]["message"], len(prompts["write"])) == (3, True, calls)


@each_provider
@pytest.mark.parametrize("failure", [NO_KEY, Fail(500, "down")], ids=["key", "500"])
def test_a_providers_failure_is_never_success_and_the_best_kernel_is_kept(
    optimize, cli, models, tmp_path, provider, failure
):
    team(models, write=[SLOW], improve=[failure])
    done = optimize("--provider", provider, "--attempts", 2)
    kept = json.loads((tmp_path / "o/receipt.json").read_text())
    assert (done.code, kept["search"]["ending"], kept["search"]["winner"]) == (3, "failed", "1.1")
    assert done.json["error"]["kind"] == "ProviderError"
    assert cli("runs", "--local", "--json").json["items"][0]["state"] == "failed"
    written = [file.read_text() for file in tmp_path.rglob("*.json*")]
    assert not any("-secret" in text for text in (*written, done.out, done.err))

    prompts = team(models, improve=[FAST])
    done = cli("resume", "--json")
    assert (done.code, done.json["search"]["winner"], list(prompts)) == (0, "1.2", ["improve"])
    assert len(done.json["cost"]["calls"]) == len(kept["cost"]["calls"]) + 1


def test_the_users_wrong_kernel_is_mended_across_a_resume_and_kept(optimize, cli, runner, models, tmp_path):
    team(models, repair=[NO_KEY])
    found = runner.inspect(Problem(source=RUNNING_MAX, filename="p.py", dsl="cpp"))
    wrong = runner.assemble(AssembleJob(prepared=found.prepared, graph=found.graph, code=code(start="0"))).source
    own = wrong.replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "o").mkdir()
    (tmp_path / "o/kernel.py").write_bytes(own)
    failed = optimize("--from", "o/kernel.py", "--attempts", 1)
    (aside,) = (tmp_path / "o").glob("receipt*.json")
    assert (failed.code, failed.json["outcome"], aside.name.startswith("receipt_failed")) == (3, "failed", True)

    prompts = team(models)
    receipt = cli("resume", "--json").json
    assert (tree(receipt), receipt["started_from"]["finding"]) == ([("0.2", "repair", "0.1", True)], "rejected")
    assert list(prompts) == ["repair"] and all(text in prompts["repair"][0] for text in ("values gate", "best = 0"))
    assert "_fall_back" not in prompts["repair"][0] and receipt["summary"].endswith("This kernel is yours, mended.")
    assert [file.read_bytes() for file in (tmp_path / "o").glob("kernel_*.py")] == [own]


def test_a_failed_diagnosis_or_code_too_long_to_repair_does_not_end_the_search(optimize, models):
    overflow = Fail(400, {"message": "maximum context length"})
    team(models, write=[WRONG, FAST], diagnose=[Fail(404, {"message": "no such model"})], repair=[overflow])
    search = optimize("--attempts", 3).json["search"]
    assert (search["winner"], "does not fit either" in search["attempts"][1]["diagnosis"]) == ("1.3", True)


def test_a_failed_search_keeps_the_kernel_that_was_there(optimize, models, tmp_path):
    team(models)
    optimize("--attempts", 1)
    earlier = (tmp_path / "o/kernel.py").read_text()
    team(models, write=[SLOW], improve=[NO_KEY])
    assert optimize("--attempts", 2, "--fresh").code == 3
    assert [file.read_text() for file in (tmp_path / "o").glob("kernel_*.py")] == [earlier]


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ("[models.budget]\nusd = 50", (), "may not raise `budget.usd`"),
        ("", ("--record", "p.py/tape"), "cannot record"),
        ("", ("--local-url", "http://me:hunter2@127.0.0.1/v1"), "does not belong in a URL"),
        ("", ("--local-url", "http://[127.0.0.1/v1"), "providers.local.url"),
        ("[modles]\nbudget = {usd = 1}", (), "`modles` is unknown"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_spent(optimize, models, tmp_path, settings, flags, cause):
    (tmp_path / "fusewright.toml").write_text(settings)
    done = optimize(*flags)
    assert (done.code, cause in done.err, "hunter2" in done.err, models.seen) == (2, True, False, [])


@pytest.mark.stack
def test_ideas_are_tried_side_by_side_and_a_buggy_one_is_not_buried(optimize, models):
    together = threading.Barrier(2, timeout=60)

    def sketch(_):
        together.wait()
        return Say("Scan.")

    prompts = team(models, propose=TWO_IDEAS, sketch=[sketch], write=[WRONG] * 2 + [FAST], repair=[WRONG])
    receipt = optimize("--attempts", 7).json
    assert [(a[0], a[1]) for a in tree(receipt)[:4]] == [
        ("1.1", "write"),
        ("1.2", "repair"),
        ("1.3", "repair"),
        ("1.4", "write"),
    ]
    assert (receipt["search"]["winner"], len(prompts["sketch"])) == ("1.4", 2)
    assert "never correct" in prompts["write"][-1]


def test_a_winner_that_fails_on_fresh_seeds_gives_way(optimize, models, runner, monkeypatch):
    verify, seen = runner.verify, set()

    def unlucky(job):
        is_again, _ = job.source in seen, seen.add(job.source)
        spoilt = (
            job.source.replace("best = -inf", "best = 0")
            if is_again and "sleep(0.002)" not in job.source
            else job.source
        )
        return verify(job.model_copy(update={"source": spoilt}))

    monkeypatch.setattr(runner, "verify", unlucky)
    team(models, write=[SLOW], improve=[FAST])
    search = optimize("--attempts", 2).json["search"]
    assert (search["winner"], "when judged again" in search["attempts"][1]["diagnosis"]) == ("1.1", True)


def test_a_kernel_that_a_busy_machine_could_not_compare_is_compared_again_for_free(
    optimize, models, runner, monkeypatch
):
    def measured(source):
        kernel_ms = 1 if "running_max" in source else 2
        return timing(6 / kernel_ms, kernel_ms, contention=contention)

    script_timing(runner, monkeypatch, measured)
    source, contention = problem("x: return x.cummax(-1).values", "torch.randn(4, 33)"), BUSY
    team(models)
    first = optimize("--attempts", 1, source=source).json
    assert (first["author"], first["search"]["runner_up"]) == ("generator", "1.1")
    assert "did not decide whether attempt 1.1 is faster" in first["summary"]
    contention = None
    again = optimize("--attempts", 1, source=source).json
    assert (again["author"], again["cost"]["calls"], len(again["attempts"])) == ("model", [], 1)


def test_the_generators_kernel_stays_unless_it_is_beaten_and_the_planner_can_stop(optimize, models):
    prompts = team(models, propose=[Say("OUTLOOK: It is at the floor.\nSTOP: Nothing to gain.")])
    done = optimize(source=SLOW_IN_EAGER)
    assert (done.json["author"], done.json["search"]["ending"], list(prompts)) == (
        "generator",
        "planner stopped",
        ["propose"],
    )
    assert "Nothing to gain" in done.err and all(text in prompts["propose"][0] for text in ("the floor:", "nest0"))


@pytest.mark.parametrize(
    ("flags", "calls"), [(("--max-tokens", "100"), 0), (("--max-usd", "$5.10"), 2), (("--max-time", "0.001"), 0)]
)
def test_a_budget_is_checked_before_each_call(optimize, models, user_settings, flags, calls):
    user_settings.write_text("[models.prices.dear]\ninput = 0\noutput = 1000\ncache_read = 1250\n")
    prompts = team(models)
    done = optimize("--provider", "openai", "--model", "dear", *flags, source=SLOW_IN_EAGER)
    assert (done.code, done.json["author"], done.json["search"]["ending"]) == (0, "generator", "budget spent")
    assert len(prompts) == calls
    assert done.json["cost"]["usd"] == pytest.approx(calls * (WRITTEN * 1000 + CACHED * 1250) / 1e6)


@pytest.mark.stack
def test_a_repeat_is_verified_again_and_not_regenerated(optimize, real_repeats, untimed, models, tmp_path):
    team(models, write=[WRONG])
    first = optimize("--attempts", 2).json
    prompts = team(models)
    again = optimize("--attempts", 2, source=f"# Renamed and moved.\n\n{RUNNING_MAX}").json
    assert (again["remembered"], again["author"], again["cost"]["calls"], prompts) == (first["run_id"], "model", [], {})
    assert again["seed"] != first["seed"] and "Renamed and moved" in (tmp_path / "o/kernel.py").read_text()
    assert optimize("--attempts", 2, "--model", "another").json["search"]
    assert optimize("--airgap").code == 1
    assert optimize("--attempts", 1, "--fresh").json["remembered"] is None
    assert "Start a maximum at minus infinity" in prompts["propose"][0]


@pytest.mark.stack
def test_the_generators_schedule_is_remembered_and_damaged_memory_is_ignored(optimize, real_repeats, tmp_path):
    first, again = (optimize("--airgap", source=SLOW_IN_EAGER).json for _ in range(2))
    assert (again["remembered"], len(again["attempts"][0]["trials"])) == (first["run_id"], 1)
    (file,) = (tmp_path / "home/memory").iterdir()
    file.write_text("{")
    assert optimize("--airgap", source=SLOW_IN_EAGER).json["remembered"] is None


@pytest.mark.stack
def test_a_recorded_run_replays_with_no_provider(optimize, models, monkeypatch):
    team(models, write=[WRONG])
    first = optimize("--record", "tape").json
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "FUSEWRIGHT_LOCAL_URL", "FUSEWRIGHT_LADDER"):
        monkeypatch.delenv(name)
    calls = len(models.seen)
    again = optimize("--replay", "tape", "--fresh").json
    assert (tree(again), again["kernel_sha256"], len(models.seen)) == (tree(first), first["kernel_sha256"], calls)


def test_airgap_opens_no_connection(optimize, models, runner, monkeypatch):
    """The runner's children cannot open one at all, which test_confinement shows."""
    seen, events = [], ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")
    watching = [True]
    sys.addaudithook(lambda event, args: seen.append(args) if watching and event in events else None)
    try:
        team(models, propose=[Say("STOP: No.")])
        for source in (problem("a: return a @ a", "torch.randn(8, 8)"), SLOW_IN_EAGER):
            assert (optimize("--airgap", "--provider", "openai", source=source).code, seen, models.seen) == (0, [], [])
        optimize(source=SLOW_IN_EAGER)
        assert seen and models.seen
    finally:
        watching.clear()


@pytest.mark.stack
def test_a_description_is_confirmed_before_more_is_spent(optimize, untimed, cli, models, monkeypatch, tmp_path):
    prompts = team(models, describe=[block(RUNNING_MAX.replace("cummax", "cumax")), block(RUNNING_MAX)])
    words = ("optimize", "--describe", "running {{ maximum }}", "--out", "o", "--dsl", "cpp", "--attempts", 1, "--json")
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    done = cli(*words)
    assert (done.code, list(prompts), (tmp_path / "o/problem.py").read_text()) == (3, ["describe"], RUNNING_MAX)
    assert "running {{ maximum }}" in prompts["describe"][0] and "no attribute 'cumax'" in prompts["describe"][1]
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    receipt = cli(*words).json
    assert (receipt["outcome"], receipt["description"], len(receipt["cost"]["calls"])) == ("kernel", words[2], 4)
    assert cli(*words, "--airgap").code == 2


@pytest.mark.stack
def test_a_models_kernel_must_serve_the_hinted_range(optimize, untimed, models):
    hinted = RUNNING_MAX.replace("(4, 33)", "(4, n)") + "n = 33  # @hint: n in range(8, 40)\n"
    general = code().replace("rows) {", "rows, int64_t n) {").replace("33", "n").replace("c_int64]", "c_int64] * 2")
    prompts = team(models, repair=[block(general.replace("len(x)", "*x.shape"))])
    receipt = optimize("--attempts", 2, source=hinted).json
    assert "ranges from 8 to 40" in prompts["write"][0]
    assert (receipt["search"]["attempts"][0]["gates"][-1]["gate"], receipt["search"]["winner"]) == ("sizes", "1.2")
    assert receipt["serves"] == ["n in range(8, 40)"]


def test_a_forward_that_cannot_be_exported_and_a_kernel_that_stands_alone(
    optimize, untimed, models, monkeypatch, tmp_path
):
    branching = RUNNING_MAX.replace(
        "x.double().cummax(-1).values.float()", "self.gain * x.cummax(-1).values if x.isnan().sum() >= 0 else x"
    )
    branching = branching.replace("__init__(self)", "__init__(self, gain=1)").replace("pass", "self.gain = gain")
    alone = "(torch.nn.Module):\n    def __init__(self, gain=1):\n        super().__init__()\n"
    team(models, write=[block(code().replace("(Model):", alone))])
    assert optimize("--attempts", 1, source=branching).json["author"] == "model"
    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with pytest.warns(RuntimeWarning):
        result = runpy.run_path(str(tmp_path / "o/kernel.py"))["ModelNew"](3)(x := torch.randn(4, 33))
    assert result.equal(3 * x.cummax(-1).values)


class RunningMax(torch.nn.Module):
    def forward(self, x):
        return x.double().cummax(-1).values.float()


@pytest.mark.stack
def test_a_live_module_gets_a_model_only_when_given_a_budget(cli, untimed, models):
    prompts, x = team(models), torch.randn(4, 33)
    with pytest.raises(fusewright.NoKernelError):
        fusewright.optimize(RunningMax(), x)
    assert not prompts
    fast, receipt = fusewright.optimize(RunningMax(), x, budget=fusewright.SearchBudget(attempts=1))
    assert (receipt.author, ".cummax(-1)" in prompts["write"][0]) == ("model", True)
    assert fast(x).equal(x.cummax(-1).values)


@pytest.mark.sweep
def test_models_are_told_that_a_kernel_is_for_training_and_may_write_one(optimize, models):
    folder = prompts_folder() / "skills" / "autograd-functions"
    example = (folder / "SKILL.md").read_text().partition("```python\n")[2].partition("```")[0]
    prompts = team(models, write=[block(example)])
    source = (folder / "problem.py").read_text()
    receipt = optimize("--provider", "openai", "--attempts", 1, "--backward", source=source).json
    for task in ("propose", "sketch", "write"):
        assert "The kernel is for training" in prompts[task][0]
    assert "torch.is_grad_enabled()" in prompts["write"][0]
    assert receipt["backward"] and tree(receipt) == [("1.1", "write", None, True)]
