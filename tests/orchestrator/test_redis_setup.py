"""Writing the settings for a Redis of one's own, from a URL for each role."""

import re
import sys

import psutil
import pytest

from agent_runtime.errors import InputError
from orchestrator.redis_setup import ROLES, main


@pytest.fixture
def written(tmp_path, monkeypatch):
    for role in ROLES:
        (tmp_path / f"{role}.url").write_text(f"redis://{role}:secret@hub")
    monkeypatch.setattr(sys, "argv", ["redis_setup", str(tmp_path / "new"), "--urls", str(tmp_path)])
    return tmp_path / "new/redis.conf"


def test_urls_are_read_as_the_pods_read_them(written, tmp_path):
    main()
    expected = written.read_text()
    (tmp_path / "agent.url").write_text("redis://agent:secret@hub\r\n", "utf-16")
    with pytest.raises(InputError, match=r"agent\.url is not UTF-8"):
        main()
    (tmp_path / "agent.url").write_text("redis://agent:secret@hub\r\n", "utf-8-sig")
    main()
    assert written.read_text() == expected


@pytest.mark.parametrize("text", [None, "", "secret", "redis://backup@hub", "redis://backup:secret@[hub"])
def test_a_role_with_no_password_is_refused_by_its_file(written, tmp_path, text):
    (path := tmp_path / "backup.url").unlink()
    if text is not None:
        path.write_text(text)
    with pytest.raises(InputError, match=r"backup\.url"):
        main()
    assert not written.exists()


@pytest.mark.parametrize(("given", "size"), [("268435456", 1 << 28), ("256Mi", 1 << 28), ("0.5 GB", 5e8), ("", None)])
def test_maxmemory_leaves_room_for_a_fork_within_the_limit(written, monkeypatch, given, size):
    monkeypatch.setenv("FUSEWRIGHT_REDIS_MEMORY", given)
    main()
    most = int(re.search(r"^maxmemory (\d+)$", written.read_text(), re.MULTILINE)[1])
    assert size / 3 < most < size / 2 if size else 0 < most < psutil.virtual_memory().total / 8


@pytest.mark.parametrize("given", ["lots", "512", "-1G"])
def test_a_memory_limit_that_cannot_work_is_refused(written, monkeypatch, given):
    monkeypatch.setenv("FUSEWRIGHT_REDIS_MEMORY", given)
    with pytest.raises(InputError, match="FUSEWRIGHT_REDIS_MEMORY"):
        main()
