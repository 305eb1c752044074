"""Who may name a provider, what a project's file may say, and what each server is sent."""

import json
import re
from pathlib import Path

import pytest

import fusewright
from agent_runtime.core.loop.readiness import ready_llms
from agent_runtime.errors import InputError, ProviderError
from agent_runtime.llm.settings import load_settings
from tests.agent_runtime.llm.test_fallback import ASK, providers_of
from tests.support.generating import problem
from tests.support.model_server import Fail, Say
from tests.support.searching import by_sleeps, remember_jobs
from tests.support.timings import script_timing

pytestmark = pytest.mark.needs("anthropic", "openai", "genai_prices")
GEMM = problem("a: return a @ a", "torch.randn(8, 8)")
TURN_ON = "export FUSEWRIGHT_LADDER=anthropic"
LAB = "[models.providers.lab]\nprotocol = '{protocol}'\nurl = '{url}'\nmodels = {{standard = 'm'}}\n"


@pytest.fixture
def keys(models, monkeypatch):
    """Both vendors' keys and base URLs are set, as if for another program."""
    for name in ("FUSEWRIGHT_LADDER", "FUSEWRIGHT_LOCAL_URL"):
        monkeypatch.delenv(name)
    models.answer = lambda _: Say("STOP: No.")
    return models


def test_a_key_alone_sends_nothing_and_prints_the_line_that_turns_it_on(cli, keys, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)
    Path("suite").mkdir()
    Path("suite/p.py").write_text(GEMM)
    for words, code in (
        (("optimize", "suite/p.py"), 0),
        (("bench", "suite"), 0),
        (("optimize", "suite/p.py", "--model", "claude-opus-5-6"), 2),
        (("optimize", "--describe", "a softmax"), 2),
    ):
        done = cli(*words)
        assert (done.code, done.err.count(TURN_ON), keys.seen) == (code, 1, [])
    with pytest.raises(InputError, match=TURN_ON):
        fusewright.optimize(None, (), budget=fusewright.SearchBudget())
    with pytest.raises(fusewright.FusewrightError, match="FUSEWRIGHT_LADDER"):
        fusewright.Agent("helper", description="Helps.", role="Help.").run("Hello")
    assert keys.seen == []
    monkeypatch.setenv(*TURN_ON.removeprefix("export ").split("="))
    assert ready_llms().ladder == ("anthropic",)


def test_resuming_needs_the_provider_to_be_named_still(cli, keys, runner, monkeypatch):
    remember_jobs(runner, monkeypatch, repeats_too=True)
    script_timing(runner, monkeypatch, by_sleeps)
    Path("p.py").write_text(GEMM)
    keys.answer = lambda _: Fail(401, {"message": "No"})
    monkeypatch.setenv("FUSEWRIGHT_LADDER", "anthropic")
    assert cli("optimize", "p.py", "--dsl", "cpp").code == 3
    monkeypatch.delenv("FUSEWRIGHT_LADDER")
    done = cli("resume")
    assert (done.code, f"{TURN_ON}  # or openai" in done.err, len(keys.seen)) == (3, True, 1)


@pytest.mark.parametrize(
    ("variables", "settings", "path"),
    [
        ({"FUSEWRIGHT_LADDER": "anthropic"}, "", "/v1/messages"),
        ({"FUSEWRIGHT_LOCAL_URL": "{url}/v1"}, "", "/v1/chat/completions"),
        ({"FUSEWRIGHT_MODEL_SETTINGS": "models.ladder = ['openai']"}, "", "/v1/responses"),
        ({}, "models.ladder = ['openai']", "/v1/responses"),
        ({}, "models.providers.anthropic.timeout_s = 30", "/v1/messages"),
    ],
)
def test_a_rate_limit_falls_back_to_no_provider_that_was_not_named(
    keys, monkeypatch, user_settings, variables, settings, path
):
    keys.answer = lambda _: Fail(429, {"message": "Slow down"})
    user_settings.write_text(settings)
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(url=keys.url))
    with pytest.raises(ProviderError, match="rate limit"):
        providers_of()[0].complete(ASK)
    assert {request["path"] for request in keys.seen} == {path}


def test_another_programs_broken_variables_do_not_matter_until_their_vendor_is_named(keys, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "not a URL")
    monkeypatch.setenv("OPENAI_API_KEY", "pasted\u2026")
    keys.answer = lambda _: Fail(401, {"message": "No"})
    with pytest.raises(ProviderError, match="bad key"):
        providers_of("anthropic")[0].complete(ASK)
    with pytest.raises(InputError, match="OPENAI_BASE_URL is wrong"):
        providers_of("openai")


def test_a_provider_with_a_key_and_no_url_does_not_become_the_sdks_vendor(keys, user_settings):
    user_settings.write_text("[models.providers.lab]\nprotocol = 'chat'\nkey_variable = 'OPENAI_API_KEY'")
    assert load_settings().ladder == ()
    with pytest.raises(InputError, match="lab, which needs a `url`"):
        load_settings({"ladder": "lab"})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[models", "cannot be read"),
        ("models.streem = true", "`streem`"),
        ("models.budget.usd = 'much'", "is wrong: budget.usd"),
        ("models.budget.usd = nan", "is wrong: budget.usd"),
        ("models.budget = 7", "is wrong: budget"),
        ("models.providers = 7", "`providers`"),
        ("models.ladder = ['anthropic']", "may not turn on 'anthropic'"),
        ("models.ladder = 'openai, anthropic'", "may not turn on 'anthropic'"),
        ("models.providers.local.url = 'URL'", "`providers.local.url`"),
        ("models.providers.openai.url = 'URL'", "`providers.openai.url`"),
        ("models.providers.theirs = {protocol = 'chat', url = 'URL'}", "`providers.theirs.protocol`"),
        ("models.providers.theirs.timeout_s = 1", "`providers.theirs`"),
        ("models.providers.local.key_variable = 'OPENAI_API_KEY'", "`providers.local.key_variable`"),
        ("models.providers.openai.models.fast = 'unpriced'", "`providers.openai.models`"),
        ("models.providers.relay.folder = 'box'", "`providers.relay.folder`"),
        ("models.model = 'unpriced'", "`model`"),
        ("models.prices.'gpt-6.2-sol' = {input = 0, output = 0}", "`prices`"),
        ("models.record = 'tape'", "`record`"),
        ("models.replay = 'tape'", "`replay`"),
        ("models.skills = ['skills']", "`skills`"),
        ("models.budget.usd = 3", "raise `budget.usd` from 2 to 3"),
        ("models.budget.suite_usd = 26", "raise `budget.suite_usd` from 25 to 26"),
        ("models.budget.tokens = '2000000'", "raise `budget.tokens` from 1000000 to 2000000"),
        ("models.budget.attempts = 7", "raise `budget.attempts`"),
        ("models.budget.seconds = 1801", "raise `budget.seconds`"),
        ("models.providers.openai.max_output_tokens = 90000", "raise `providers.openai.max_output_tokens`"),
        ("models.providers.openai.effort = 'max'", "`providers.openai.effort`"),
        ("models.providers.openai.timeout_s = 601", "raise `providers.openai.timeout_s`"),
    ],
)
def test_a_projects_file_is_refused_with_the_key_and_its_proper_place(keys, user_settings, text, said):
    user_settings.write_text("[models]\nladder = ['openai']\nbudget = {usd = 2}")
    Path("fusewright.toml").write_text(text.replace("URL", keys.url))
    with pytest.raises(InputError, match=rf"^fusewright\.toml .*{re.escape(said)}") as raised:
        load_settings()
    assert (str(user_settings) in str(raised.value)) == ("may not" in str(raised.value))


def test_a_projects_file_lowers_limits_and_chooses_among_the_users_providers(keys, user_settings):
    Path("fusewright.toml").write_text("models.providers.anthropic.max_output_tokens = 500")
    assert load_settings().ladder == ()
    user_settings.write_text("[models]\nladder = ['anthropic', 'openai']\nbudget = {usd = 20}")
    Path("fusewright.toml").write_text("[models]\nladder = ['openai']\nbudget = {usd = 10, attempts = 2}")
    settings = load_settings()
    assert (settings.ladder, settings.budget.usd, settings.budget.attempts) == (("openai",), 10, 2)
    assert load_settings({"budget.usd": 30, "ladder": "anthropic"}).budget.usd == 30
    Path("fusewright.toml").write_text("models.ladder = []")
    assert load_settings().ladder == ("anthropic", "openai")


@pytest.mark.parametrize("protocol", ["messages", "responses", "chat"])
def test_a_vendors_variables_reach_only_that_vendor(keys, monkeypatch, user_settings, protocol):
    for vendor in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", f"X-Gate: {vendor}-gate\nAuthorization: Bearer {vendor}-auth")
    for name in ("ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, name)

    def sent_to(provider):
        providers_of(provider)[0].complete(ASK)
        return set(re.findall(r"(?:ANTHROPIC|OPENAI)[\w-]+", json.dumps(keys.seen[-1]["headers"])))

    vendor, url = ("anthropic", keys.url) if protocol == "messages" else ("openai", f"{keys.url}/v1")
    user_settings.write_text(LAB.format(protocol=protocol, url=url))
    assert (sent_to("lab"), "secret" in json.dumps(keys.seen)) == (set(), False)
    account = {"OPENAI_ORG_ID", "OPENAI_PROJECT_ID"} if vendor == "openai" else set()
    assert sent_to(vendor) == {f"{vendor.upper()}-gate", f"{vendor.upper()}-auth", *account}
    monkeypatch.delenv(f"{vendor.upper()}_BASE_URL")
    user_settings.write_text(f"models.providers.{vendor}.url = '{url}'")
    assert sent_to(vendor) == set()
