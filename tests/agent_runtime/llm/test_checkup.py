"""`fusewright doctor --models`."""

import json
from pathlib import Path

import pytest

from tests.support.model_server import PROVIDERS, Fail, Say, cap_of

pytestmark = pytest.mark.needs("anthropic", "openai", "genai_prices")


def checks(done):
    return {check["name"]: (check["ok"], check["detail"]) for check in done.json["checks"]}


def test_each_named_provider_gets_one_tiny_call_even_if_it_only_thinks(cli, models, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_RECORD", "tape")
    models.answer = lambda _: Say("OK.", thinks=100)
    done = cli("doctor", "--models", "--json")
    assert (done.code, tuple(checks(done)), [cap_of(body) for body in models.seen]) == (0, PROVIDERS, [64] * 3)
    assert "claude-sonnet" in checks(done)["anthropic"][1] and not Path("tape").exists()


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (Fail(401, {"message": "first-secret is wrong"}), "bad key: [key] is wrong. Check ANTHROPIC_API_KEY"),
        (Fail(403, {"message": "Not here."}), "forbidden: Not here. Check that this account"),
        (Fail(404, {"message": "No such model"}), "the model, claude-sonnet"),
        (Fail(529, {"message": "Overloaded"}), "try again later"),
        (Say(stop="refusal", refusal={"category": "cyber"}), "category: cyber"),
    ],
)
def test_a_failure_is_named_and_the_other_providers_are_still_checked(cli, models, monkeypatch, bad, told):
    monkeypatch.delenv("OPENAI_API_KEY")
    models.script += [bad, Say("OK.")]
    done = cli("doctor", "--models", "--json")
    found = checks(done)
    assert (done.code, [ok for ok, _ in found.values()], len(models.seen)) == (3, [False, False, True], 2)
    assert told in found["anthropic"][1] and "OPENAI_API_KEY" in found["openai"][1]
    assert "secret" not in json.dumps(done.json)


def test_ollamas_small_context_and_a_relay_folder_are_checked(cli, models, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_LADDER", "local,relay")
    monkeypatch.setenv("FUSEWRIGHT_RELAY", "file/box")
    Path("file").touch()
    models.context, models.answer = 4096, lambda _: Say("OK.")
    found = checks(cli("doctor", "--models", "--json"))
    assert "4,096 tokens" in found["local"][1] and "cannot write" in found["relay"][1]
    models.context = 64_000
    Path("file").unlink()
    assert cli("doctor", "--models").code == 0


def test_a_key_alone_is_not_called(cli, models, monkeypatch):
    for name in ("FUSEWRIGHT_LADDER", "FUSEWRIGHT_LOCAL_URL"):
        monkeypatch.delenv(name)
    done = cli("doctor", "--models", "--json")
    assert (done.code, models.seen, "export FUSEWRIGHT_LADDER" in checks(done)["models"][1]) == (3, [], True)
