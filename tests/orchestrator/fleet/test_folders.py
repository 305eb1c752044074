"""What crosses between the user's folders and the agents' volume under Compose, and what does not."""

import os

import pytest

from agent_runtime.core.skills import load_skills
from agent_runtime.llm.providers.relay import put_request
from orchestrator.fleet.folders import FOLDER_NAMES, Folders

US = (os.getuid(), os.getgid())


@pytest.fixture
def folders(tmp_path):
    for name in FOLDER_NAMES:
        (tmp_path / "host" / name).mkdir(parents=True)
    (tmp_path / "volume").mkdir()
    made = Folders(tmp_path / "host", tmp_path / "volume")
    made.prepare(US, US)
    return made


def test_a_restarted_agent_gets_the_waiting_reply_only_for_the_same_question(folders):
    def reply_to(question):
        answer = put_request(folders.volume / "relay/r.ask.0.request.md", question)
        assert folders.copy() == []
        assert (folders.host / "relay/r.ask.0.request.md").read_text() == question
        return answer.exists() and answer.read_text()

    assert not reply_to("Why?")
    (folders.host / "relay/r.ask.0.reply.md").write_text("Because.", "utf-8-sig")
    folders.copy()
    assert (folders.volume / "relay/r.ask.0.reply.md").read_text() == "Because."
    assert reply_to("Why?") == "Because."
    assert not reply_to("How?")
    assert [old.read_text("utf-8-sig") for old in folders.host.glob("relay/*.old.md")] == ["Because."]
    assert not any((folders.volume / "relay").iterdir())


def test_only_regular_files_that_are_named_like_a_call_reach_the_host(folders, tmp_path):
    (private := tmp_path / "private").write_text("mine")
    (folders.volume / "relay/r.link.0.request.md").symlink_to(private)
    (folders.volume / "relay/r.ask.0.reply.md").symlink_to(private)
    os.mkfifo(folders.volume / "relay/r.pipe.0.request.md")
    for name in ("package.json", ".mcp.json", "run.sh", "ask.0.json"):
        (folders.volume / "record" / name).write_text("{}")
    (folders.host / "relay/r.ask.0.reply.md").write_text("Yes.")
    assert folders.copy() == []
    assert sorted(path.name for path in folders.host.glob("*/*")) == ["ask.0.json", "r.ask.0.reply.md"]
    assert private.read_text() == "mine"


def test_skills_and_recordings_follow_the_hosts_and_a_file_that_cannot_is_named(folders):
    def ours():
        skill = load_skills([str(folders.volume / "skills")]).get("ours")
        return skill and skill.text

    (skill := folders.host / "skills/style/SKILL.md").parent.mkdir()
    (folders.host / "replay/ask.0.json").write_text("{}")
    for text in ("Use tabs.", "Use spaces."):
        skill.write_text(f"---\r\nname: ours\r\ndescription: Our style.\r\n---\r\n{text}", "utf-8-sig")
        assert (folders.copy(), ours()) == ([], text)
    assert (folders.volume / "replay/ask.0.json").read_text() == "{}"
    skill.unlink()
    (folders.host / "skills/linked").symlink_to("/no/such/skill")
    (folders.host / "relay/r.ask.0.reply.md").write_text("Yes.", "utf-16")
    wide, linked = folders.copy()
    assert "r.ask.0.reply.md is not UTF-8" in wide and "FUSEWRIGHT_SKILLS: linked links to" in linked
    assert not ours()
