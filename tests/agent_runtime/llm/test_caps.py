"""The caps on dollars and time: for a call, a message, a problem and a suite."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

import fusewright
from agent_runtime.contracts.conversation import Budget, SearchBudget, Usage
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import BudgetError
from agent_runtime.llm.prices import pricing_of
from agent_runtime.llm.settings import VENDORS, load_settings
from fusewright.model.kernel_makers import FleetMaker, KernelOptions, LocalMaker
from fusewright.terminal import Narrator
from orchestrator.storage.record import Record
from orchestrator.workflow.drivers import in_process
from tests.agent_runtime.llm.test_fallback import ASK, providers_of
from tests.support.generating import problem
from tests.support.model_server import CACHED, FRESH, WRITTEN, Fail, Say
from tests.support.searching import FAST, RUNNING_MAX, SLOW, block, by_sleeps, code, remember_jobs, team
from tests.support.servers import staff
from tests.support.timings import script_timing

pytestmark = pytest.mark.needs("anthropic", "openai", "autogen_agentchat", "jinja2", "genai_prices")
MILLION = 1_000_000
GEMM = problem("a: return a @ a", "torch.randn(8, 8)")
HANGS = block(code(wait_s=999))
# Each reply of the scripted server then costs $1.50, whatever room it is given.
DEAR = f"[models.prices.dear]\ninput = 0\noutput = 0.001\ncache_read = {1.5 * MILLION / CACHED}\n"


@pytest.fixture
def quick(runner, monkeypatch):
    remember_jobs(runner, monkeypatch, repeats_too=True)
    script_timing(runner, monkeypatch, by_sleeps)


@pytest.fixture
def dear(models, monkeypatch, user_settings):
    """The one provider is the local server, and its model is expensive."""
    user_settings.write_text(DEAR)
    monkeypatch.setenv("FUSEWRIGHT_LADDER", "local")
    monkeypatch.setenv("FUSEWRIGHT_LOCAL_MODEL", "dear")
    return models


def test_every_default_model_has_a_price_that_is_read_with_no_connection():
    script = f"""import sys
def refuse(event, args):
    assert event not in ("socket.connect", "socket.getaddrinfo"), args
sys.addaudithook(refuse)
from agent_runtime.llm.prices import unpriced_llms
from agent_runtime.llm.settings import load_settings
assert "genai_prices" not in sys.modules
print(unpriced_llms(load_settings().model_copy(update={{"ladder": {tuple(VENDORS)}}})))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("provider", "model", "is_priced"),
    [
        ("anthropic", "claude-of-next-year", False),
        ("local", "claude-sonnet-4-5", True),
        ("local", "openai/gpt-4o", True),
        ("local", "gpt-oss-120b", False),
        ("local", "deepseek-chat", False),
        ("gateway", "deepseek/deepseek-chat", True),
        ("hosted", "deepseek-chat", True),
    ],
)
def test_a_price_is_found_by_vendor_url_or_name_but_not_for_ones_own_weights(user_settings, provider, model, is_priced):
    user_settings.write_text(
        "[models.providers]\n"
        "gateway = {protocol = 'chat', url = 'http://127.0.0.1/v1', key_variable = 'GATEWAY_KEY'}\n"
        "hosted = {protocol = 'chat', url = 'https://api.deepseek.com/v1'}\n"
    )
    assert bool(pricing_of(load_settings({"ladder": ""}), provider, model)) == is_priced


def test_settings_override_the_listed_price_and_a_cache_write_costs_more_than_input(user_settings):
    def costs():
        pricing = pricing_of(load_settings(), "anthropic", "claude-sonnet-4-5")
        return [pricing(Usage(**{f"{kind}_tokens": 1000})) * 1000 for kind in ("input", "cache_write", "cache_read")]

    assert costs() == pytest.approx([3, 3.75, 0.3])
    user_settings.write_text("models.prices.claude-sonnet-4-5 = {input = 8, output = 9}")
    assert costs() == pytest.approx([8, 10, 8])


def test_a_listed_price_limits_the_answer_and_an_unpriced_model_keeps_its_token_cap(models):
    models.answer = lambda _: Say("Yes.")
    fallback, uses, _ = providers_of("anthropic", budget=Budget(usd=0.15), model="claude-sonnet-4-5")
    fallback.complete(ASK)
    assert 9980 < models.seen[0]["max_tokens"] < 10_000
    assert uses[0].cost_usd == pytest.approx((3 * FRESH + 0.3 * CACHED + 15 * WRITTEN) / MILLION)
    fallback, uses, _ = providers_of("local", budget=Budget(tokens=4100, usd=1e-9))
    fallback.complete(ASK)
    with pytest.raises(BudgetError, match="token"):
        fallback.complete(ASK)
    assert [use.cost_usd for use in uses] == [None]


def test_a_problem_stops_at_five_dollars_and_an_unpriced_model_says_so(cli, quick, dear):
    Path("p.py").write_text(GEMM)
    team(dear, propose=[Say("IDEA: Tiles\nSmall ones.")], write=[Say("No code.")])
    receipt = cli("optimize", "p.py", "--dsl", "cpp", "--json").json
    assert (receipt["search"]["budget"]["usd"], receipt["search"]["ending"], len(dear.seen)) == (5, "budget spent", 4)
    team(dear, propose=[Say("STOP: No.")])
    done = cli("optimize", "p.py", "--dsl", "cpp", "--model", "mine", "--json")
    told = "no price is known for mine, so the token cap"
    assert (done.code, told in done.err, told in done.json["notes"][0]) == (0, True, True)


def test_a_suite_stops_at_its_cap_and_resuming_counts_what_it_has_spent(cli, quick, dear):
    Path("suite").mkdir()
    for name in "abc":
        Path(f"suite/{name}.py").write_text(GEMM)
    team(dear, propose=[Say("STOP: No.")])

    def bench(*flags):
        suite = cli("bench", "suite", "--dsl", "cpp", "--fresh", "--json", *flags).json
        return [entry["capped"] for entry in suite["problems"]], round(suite["cost_usd"], 2), len(dear.seen)

    assert bench("--max-suite-usd", 3) == ([False, False, True], 3, 2)
    assert bench("--max-suite-usd", 3, "--resume") == ([False, False, True], 3, 2)
    done = cli("bench", "suite", "--dsl", "cpp", "--fresh", "--resume")
    assert ("cost $4.5000 of the $25 that the suite may spend" in done.out, len(dear.seen)) == (True, 3)


@pytest.mark.sweep
def test_a_replayed_suite_stops_at_its_cap_and_costs_nothing(cli, quick, dear):
    Path("suite").mkdir()
    for name in "abc":
        Path(f"suite/{name}.py").write_text(GEMM)
    team(dear, propose=[Say("STOP: No.")])
    cli("optimize", "suite/a.py", "--dsl", "cpp", "--record", "kept")
    suite = cli("bench", "suite", "--dsl", "cpp", "--fresh", "--json", "--replay", "kept", "--max-suite-usd", 3.5).json
    assert ([entry["capped"] for entry in suite["problems"]], suite["cost_usd"]) == ([False, False, True], 0)


def test_a_models_kernels_share_one_cap_and_a_failed_run_counts(cli, runner, quick, dear):
    team(dear, sketch=[Fail(401, {"message": "No"})])
    make = LocalMaker(runner, KernelOptions("cpp", SearchBudget(suite_usd=1.5), Narrator(None), False))
    make([("first", GEMM), ("second", f"{GEMM}\n")])
    assert (round(make.suite.spent_usd, 2), len(dear.seen)) == (1.5, 1)


@pytest.mark.stack
def test_kernels_made_on_a_stack_share_the_cap_and_keep_the_stacks_lower_one(api, runner, quick, dear, monkeypatch):
    team(dear, propose=[Say("STOP: No.")])
    api.staff(ready_llms({"budget.usd": 2}))
    make = FleetMaker(fusewright.Client(), KernelOptions("cpp", SearchBudget(suite_usd=4), Narrator(None), False))
    other = problem("a: return a @ a", "torch.randn(9, 9)")
    (first,), (second,) = make([("first", GEMM)]), make([("second", other)])
    assert (first.receipt.search.budget.usd, second.receipt.search.budget.usd) == (2, 2)
    assert round(make.suite.spent_usd, 2) == 3


def test_a_users_agent_has_a_dollar_cap_that_simultaneous_calls_cannot_pass(dear, user_settings):
    """Each call may cost $2.48 and does, so the $5 of a message pay for two."""
    user_settings.write_text("[models.prices.dear]\ninput = 0\noutput = 310\ncache_read = 82574\n")
    dear.answer = lambda _: Say("Yes.")

    async def fan_out(context, message):
        done = await asyncio.gather(*(context.complete(f"Question {k}") for k in range(8)), return_exceptions=True)
        return {"refused": sum(isinstance(result, BudgetError) for result in done)}

    result = fusewright.Agent("spender", description="Asks.", role="Ask.", handler=fan_out).run("Go")
    assert (result.data, len(dear.seen), round(result.usd, 2)) == ({"refused": 6}, 2, 4.96)


@pytest.fixture
def little_time_for(monkeypatch, runner):
    """Gives the gates of the kernel with that text half a second, as if the search's time were nearly over."""
    verify = runner.verify

    def arrange(text):
        def hurried(job):
            assert job.time_limit_s or text not in job.source
            return verify(job.model_copy(update={"time_limit_s": 0.5}) if text in job.source else job)

        monkeypatch.setattr(runner, "verify", hurried)

    return arrange


def test_the_time_limit_stops_the_gates_and_the_best_kernel_so_far_is_delivered(cli, models, quick, little_time_for):
    Path("p.py").write_text(RUNNING_MAX)
    little_time_for("sleep(999)")
    words = ("optimize", "p.py", "--out", "o", "--dsl", "cpp", "--json", "--fresh")
    team(models, write=[HANGS])
    done = cli(*words)
    assert (done.code, "the time ran out before attempt 1.1 was judged" in done.err) == (3, True)
    team(models, write=[SLOW], improve=[HANGS])
    done = cli(*words)
    search = done.json["search"]
    assert (done.code, search["ending"], search["winner"]) == (0, "budget spent", "1.1")
    assert (search["attempts"][1]["finding"], search["attempts"][1]["gates"]) == ("undecided", [])
    assert "first verdicts" in " ".join(done.json["notes"]) and "rejected" not in done.err


def test_time_that_a_step_waits_for_its_turn_counts_in_process(cli, models, quick, monkeypatch):
    """The clock jumps past the limit between two steps, so no step's own duration shows it."""
    Path("p.py").write_text(RUNNING_MAX)
    prompts, real = team(models, write=[FAST]), in_process.time.monotonic

    class Clock:
        late_s = 0

        def monotonic(self):
            return real() + self.late_s

    def record_of(run, trace, of=Record.of):
        Clock.late_s = 900 if any(".assemble." in (envelope.parent_id or "") for envelope in trace) else 0
        return of(run, trace)

    monkeypatch.setattr(in_process, "time", Clock())
    monkeypatch.setattr(Record, "of", record_of)
    done = cli("optimize", "p.py", "--dsl", "cpp", "--max-time", 600, "--json")
    assert (done.code, "before the gates began" in done.err, len(prompts["write"])) == (3, True, 1)


@pytest.mark.stack
def test_the_time_limit_stops_the_gates_over_the_bus(bus, runner, models, quick, little_time_for, monkeypatch):
    monkeypatch.setattr(runner.sandbox, "heartbeat", runner.sandbox.heartbeat)
    little_time_for("sleep(999)")
    staff(bus, runner, ready_llms())
    team(models, write=[SLOW], improve=[HANGS])
    sent = bus.publish("planner", {"payload_type": "optimize", "payload": {"source": RUNNING_MAX, "dsl": "cpp"}})
    reply = bus.result(sent)
    search = reply["payload"]["receipt"]["search"]
    assert (reply["payload_type"], search["ending"], search["winner"]) == ("result", "budget spent", "1.1")
    assert "the time budget ran out during the gates" in json.dumps(search["attempts"][1])
