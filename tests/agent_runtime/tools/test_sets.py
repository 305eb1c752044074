"""Each built-in tool's work and its guard, on temporary folders and loopback servers."""

import contextlib
import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from agent_runtime.contracts.card import Http
from agent_runtime.custom.definition import asking_tools
from agent_runtime.tools.addresses import check_addresses, is_listed, is_public
from agent_runtime.tools.sets import built_in_tools
from fusewright import Agent, DeniedError, FusewrightError, InputError, ToolError, tool
from orchestrator.fleet.local_stack import free_port
from tests.support.own_agents import caller, git, remote_with_a_commit, script
from tests.support.paths import ROOT
from tests.support.servers import eventually

pytestmark = pytest.mark.needs("autogen_agentchat", "mcp", "httpx2", "git")


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("name", built_in_tools())
def test_every_tool_is_documented_and_off_unless_granted(name):
    assert f"`{name}`" in (ROOT / "docs/agents.md").read_text()
    with pytest.raises(FusewrightError, match="its card does not list that tool"):
        caller()(name)


@pytest.mark.parametrize(
    ("card", "asking"),
    [
        ({}, "delete_file git_branch git_clone git_pull git_push http_get http_post web_search page"),
        ({"waive": ["git", "http_get", "search", "delete_file", "page"]}, "http_post"),
        (
            {"waive": ["git", "http", "search", "files"], "approve": ["git_push", "read_file"]},
            "read_file git_push page",
        ),
        (
            {"waive": ["git", "http_get", "search", "page"], "approve": ["http"]},
            "delete_file http_post",
        ),
    ],
)
def test_what_deletes_or_reaches_outside_asks_unless_the_card_waives_it(card, asking):
    @tool(effect="external")
    def page() -> None: ...

    @tool(effect="external", approval=False)
    def ping() -> None: ...

    asked, url = [], f"http://127.0.0.1:{free_port()}/"
    settings = {"http": {"allow": ["example.test"]}, "search": {"engine": "searxng", "url": url}, "workspace": "w"}
    call = caller(tools=["files", "git", "http", "search", page, ping], approver=asked.append, **settings, **card)
    git(Path.cwd(), "init", "--quiet", "w")
    calls = [
        *((name, {"path": "a"}) for name in ("read_file", "delete_file")),
        ("write_file", {"path": "a", "content": ""}),
        *(("git_branch", {"name": "b", "delete": delete}) for delete in (False, True)),
        *((name, {}) for name in ("git_clone", "git_pull", "git_push")),
        *((name, {"url": url}) for name in ("http_get", "http_post")),
        ("web_search", {"query": "x"}),
        *((name, {}) for name in ("page", "ping")),
    ]
    call("write_file", path="README", content="")
    call("git_commit", message="Start", paths="README")
    git("w", "remote", "add", "origin", str(Path.cwd() / "absent.git"))
    for name, arguments in calls:
        with contextlib.suppress(ToolError):
            call(name, **arguments)
    assert [approval.tool for approval in asked] == asking.split()
    assert sorted(asking_tools(call.agent)) == sorted(asking.split())


def test_a_waiver_must_name_a_tool_that_is_not_also_to_be_approved():
    for card, cause in (
        ({"waive": "delete_fil"}, "mean `delete_file`"),
        ({"waive": "files", "approve": "files"}, "also"),
    ):
        with pytest.raises(InputError, match=cause):
            caller(tools=["files"], **card)("list_files")


def test_files_are_written_listed_read_and_deleted(tmp_path):
    call = caller(tools=["files"], workspace="w")
    call("write_file", path="a/-b ü.txt", content="one\r\ntwo")
    (tmp_path / "w/a/-b ü.txt").chmod(0o750)
    call("write_file", path=str(tmp_path / "w/a/-b ü.txt"), content="three")
    assert (call("read_file", path="a/-b ü.txt", offset=1), (tmp_path / "w/a/-b ü.txt").stat().st_mode & 0o777) == (
        "hree",
        0o750,
    )
    assert (call("list_files"), call("list_files", recursive=True)) == (["a/"], ["a/", "a/-b ü.txt"])
    with pytest.raises(ToolError, match="not empty"):
        call("delete_file", path="a")
    assert call("file_exists", path="a/-b ü.txt") is True
    call("delete_file", path="a/-b ü.txt")
    assert call("file_exists", path="a/-b ü.txt") is False


@pytest.mark.parametrize(
    "path",
    [
        "../outside/secret",
        "{outside}/secret",
        "door/secret",
        "door/new",
        "loop/../door/secret",
        ".git/config",
        "inner/config",
        ".GIT/x",
    ],
)
@pytest.mark.parametrize("name", ["read_file", "write_file", "list_files", "delete_file", "file_exists"])
def test_no_path_or_link_leads_out_of_the_workspace(tmp_path, name, path):
    for folder in ("outside", "w/.git"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "outside/secret").write_text("kept")
    for link, target in (("door", "../outside"), ("loop", "loop"), ("inner", ".git")):
        (tmp_path / "w" / link).symlink_to(target)
    given = {"path": path.format(outside=tmp_path / "outside")} | ({"content": "x"} if name == "write_file" else {})
    with pytest.raises(ToolError, match=r"outside the workspace|git's own"):
        caller(tools=["files"], workspace="w")(name, **given)
    assert [(file.name, file.read_text()) for file in (tmp_path / "outside").iterdir()] == [("secret", "kept")]


def test_links_special_files_and_an_agents_own_definition(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    (tmp_path / "secret").write_text("kept")
    (project / "link").symlink_to("../secret")
    os.mkfifo(project / "pipe")
    call = caller(tools=["files"], workspace=".")
    for name, path, cause in (
        ("read_file", "link", "outside"),
        ("read_file", "pipe", "no file"),
        ("write_file", "link", "outside"),
        ("write_file", "agents/new.py", "defines agents"),
        ("write_file", "fusewright.toml", "defines agents"),
    ):
        with pytest.raises(ToolError, match=cause):
            call(name, path=path, **({"content": ""} if name == "write_file" else {}))
    call("delete_file", path="link")
    assert ((tmp_path / "secret").read_text(), os.listdir(project)) == ("kept", ["pipe"])
    with pytest.raises(InputError, match=r"workspace: .* holds your home folder"):
        caller(tools=["files"], workspace="~")("list_files")


@pytest.fixture
def cloned(tmp_path):
    remote = remote_with_a_commit(tmp_path / "remote.git")
    call = caller(tools=["git", "files"], workspace="w", git={"remotes": [str(remote)]})
    call("git_clone")
    return call, tmp_path / "w", remote


def test_git_does_its_work_with_hooks_off(cloned, tmp_path):
    call, work, remote = cloned
    (work / ".git/hooks").mkdir()
    for name in ("pre-commit", "commit-msg", "post-checkout", "post-merge", "pre-push", "reference-transaction"):
        (work / ".git/hooks" / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/hooked\n")
        (work / ".git/hooks" / name).chmod(0o755)
    call("git_branch", name="topic")
    call("git_checkout", branch="topic")
    for name in ("--all", "other"):
        call("write_file", path=name, content="new\n")
    call("git_add", paths=["--all"])
    assert call("git_status") == "## topic\nA  --all\n?? other" and "+new" in call("git_diff", staged=True)
    call("git_stash")
    assert (call("git_diff", staged=True), "WIP on topic" in call("git_stash", action="list")) == ("no changes", True)
    call("git_stash", action="pop")
    call("git_commit", message="--amend $(id)\n\n# Why.", paths="other")
    assert (git(work, "log", "-1", "--format=%an|%B"), "A  --all" in call("git_status")) == (
        "caller|--amend $(id)\n\n# Why.",
        True,
    )
    call("git_commit", message="The rest")
    call("git_checkout", branch="main")
    call("git_merge", branch="topic")
    call("git_branch", name="topic", delete=True)
    (tmp_path / "seed/theirs").write_text("x")
    for words in (["add", "."], ["commit", "-qm", "Theirs"], ["push", "-q", remote, "main"]):
        git(tmp_path / "seed", *words)
    with pytest.raises(ToolError, match="rejected"):
        call("git_push")
    call("git_pull")
    call("git_push")
    assert (git(remote, "rev-list", "--count", "main"), len(call("git_log", count=9).splitlines())) == ("5", 5)
    assert "topic" not in call("git_branch") and not (tmp_path / "hooked").exists()


def test_git_commits_a_deletion_whether_or_not_it_is_staged(cloned):
    call, work, _ = cloned
    call("write_file", path="other", content="x")
    call("git_commit", message="Add", paths="other")
    for name in ("README", "other"):
        call("delete_file", path=name)
    call("git_add", paths="README")
    call("git_commit", message="Remove", paths=["README", "other"])
    assert git(work, "ls-tree", "HEAD") == ""


def test_git_does_not_change_an_agents_definition(cloned, tmp_path, monkeypatch):
    _, work, remote = cloned
    seed = tmp_path / "seed"
    (seed / "agents").mkdir()
    (seed / "agents/a.md").write_text("theirs")
    for words in (["add", "."], ["commit", "-qm", "Theirs"], ["push", "-q", remote, "main", "main:topic"]):
        git(seed, *words)
    monkeypatch.chdir(work)
    git(work, "fetch", "-q")
    call, card = caller(tools=["git"], workspace="."), work / "agents/a.md"

    def refused(name, **arguments):
        with pytest.raises(ToolError, match=r"would change agents/a\.md"):
            call(name, **arguments)

    refused("git_pull")
    refused("git_checkout", branch="topic")
    refused("git_merge", branch="origin/topic")
    git(work, "merge", "-q", "origin/topic")
    card.write_text("stricter")
    refused("git_stash")
    git(work, "stash")
    refused("git_stash", action="pop")
    call("git_checkout", branch="topic")
    assert (card.read_text(), git(work, "branch", "--show-current")) == ("theirs", "topic")


def test_git_refuses_options_strangers_and_paths_outside(cloned, tmp_path):
    call, work, remote = cloned
    (work / "plain").mkdir()
    for name, arguments, cause in (
        ("git_diff", {"revision": "--output=../leak"}, "revision: .* is not a revision"),
        ("git_log", {"revision": "--output=../leak"}, "is not a revision"),
        ("git_checkout", {"branch": "-f"}, "is not a revision"),
        ("git_merge", {"branch": "--abort"}, "is not a revision"),
        ("git_branch", {"name": "-D"}, "is not the name"),
        ("git_stash", {"action": "clear"}, "action"),
        ("git_push", {"branch": "+main"}, "is not the name"),
        ("git_push", {"branch": "main:other"}, "is not the name"),
        ("git_pull", {"remote": "--upload-pack=true"}, "is not the name"),
        ("git_push", {"remote": "plain"}, "there is no remote plain"),
        ("git_diff", {"paths": ["../seed/README", "README"]}, "outside the workspace"),
        ("git_add", {"paths": ["../seed"]}, "outside the workspace"),
        ("git_commit", {"message": "m", "repository": "../seed"}, "outside the workspace"),
        ("git_status", {"repository": "plain"}, "not the top of a git repository"),
        ("git_clone", {"url": str(tmp_path / "seed"), "folder": "x"}, "not among the card's git.remotes"),
        ("git_clone", {"folder": "../x"}, "outside the workspace"),
    ):
        with pytest.raises(FusewrightError, match=cause):
            call(name, **arguments)
    assert not (tmp_path / "leak").exists() and not (remote / "pushes").exists()


def test_a_conflict_is_undone_and_an_approved_push_is_of_one_commit(cloned):
    call, work, remote = cloned
    call("git_branch", name="topic")
    for branch in ("topic", "main"):
        call("git_checkout", branch=branch)
        call("write_file", path="README", content=branch)
        call("git_commit", message=f"On {branch}", paths=["README"])
    with pytest.raises(ToolError, match="The merge was undone"):
        call("git_merge", branch="topic")
    assert (work / "README").read_text() == "main"

    def approver(approval):
        git(work, "commit", "--allow-empty", "-m", "Slipped in")
        return "On main" in approval.reason and str(remote) in approval.reason

    caller(tools=["git"], approve=["git"], workspace="w", approver=approver)("git_push")
    assert git(remote, "log", "-1", "--format=%s", "main") == "On main"


class WebSite(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.server.seen.append(
            seen := {
                "method": self.command,
                "body": body,
                "query": query,
                "headers": {k.lower(): v for k, v in self.headers.items()},
            }
        )
        hits = [{"title": "T", "url": "https://example.com/", "content": "a", "description": "<strong>a</strong>"}] * 3
        status, headers, data = {
            "/move": (int(query.get("status", 302)), {"location": query.get("to", "/move")}, b""),
            "/packed": (200, {"content-encoding": "gzip"}, gzip.compress(b"a" * 10**6)),
            "/search": (200, {}, json.dumps({"results": hits}).encode()),
            "/brave": (200, {}, json.dumps({"web": {"results": hits}}).encode()),
            "/closed/search": (403, {}, b""),
        }.get(url.path, (200, {}, json.dumps(seen).encode()))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(data)
            while url.path == "/drip":
                self.wfile.write(b".")
                time.sleep(0.02)

    do_POST = do_GET


@pytest.fixture
def sites():
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), WebSite) as a,
        ThreadingHTTPServer(("127.0.0.1", 0), WebSite) as b,
    ):
        for server in (a, b):
            server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
            server.url = f"http://{server.host}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield a, b
        a.shutdown()
        b.shutdown()


def test_http_gets_posts_and_keeps_secrets_to_their_host(sites, monkeypatch):
    a, b = sites
    monkeypatch.setenv("A_TOKEN", "hush")
    named = f"localhost:{b.server_port}"
    call = caller(tools=["http"], http={"private": [a.host, named], "tokens": {a.host: "A_TOKEN"}})
    sent = json.loads(call("http_post", url=f"{a.url}/x", json={"k": 1}, headers={"Host": "other"})["text"])
    assert (sent["body"], sent["headers"]["authorization"], sent["headers"]["host"]) == (
        '{"k": 1}',
        "Bearer hush",
        a.host,
    )
    for status, expected in ((303, ("GET", "")), (307, ("POST", "text"))):
        moved = call(
            "http_post", url=f"{a.url}/move?status={status}&to=http://{named}/x", text="text", headers={"X-Key": "k"}
        )
        assert (moved["url"], b.seen[-1]["method"], b.seen[-1]["body"]) == (f"http://{named}/x", *expected)
        assert b.seen[-1]["headers"]["host"] == named and not {"authorization", "x-key"} & set(b.seen[-1]["headers"])


def test_http_checks_every_hop_and_caps_size_and_time(sites):
    a, b = sites
    named = f"localhost:{b.server_port}"
    call = caller(tools=["http"], http={"private": [a.host], "allow": [named], "max_size": "1kB"})
    for url, cause in (
        (b.url, "not among the hosts"),
        (f"{a.url}/move?to={b.url}", "not among the hosts"),
        (f"http://{named}/", "has the private address"),
        (f"{a.url}/move?to=http://{named}/", "has the private address"),
        (f"{a.url}/move?to=file:///etc/hostname", "starts with http"),
        (f"http://{a.host}@{b.host}/", "holds no password"),
        (f"{a.url}/move", "more than 5 redirects"),
    ):
        with pytest.raises(ToolError, match=cause):
            call("http_get", url=url)
    with pytest.raises(ToolError, match="no complete answer within 1 s"):
        caller(tools=["http"], http={"private": [a.host], "timeout_s": 1})("http_get", url=f"{a.url}/drip")
    big = call("http_get", url=f"{a.url}/packed")
    assert (b.seen, big["truncated"], big["text"]) == ([], True, "a" * 1000)
    with pytest.raises(ToolError, match="over the limit"):
        call("http_post", url=a.url, text="a" * 1001)


def test_address_rules():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1"
    private += " 192.0.0.9 ::1 :: fe80::1%eth0"
    private += " fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1"
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ("93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34")))
    with pytest.raises(ToolError, match=r"private address 10\.0\.0\.1"):
        check_addresses(Http(allow=["*"]), "example.com", 443, ["93.184.216.34", "10.0.0.1"])
    entries = ["*.Example.com", "https://example.org:8443/", "::1"]
    allowed = [("a.example.com", 80), ("example.org", 8443), ("::1", 1)]
    refused = [("example.com", 80), ("badexample.com", 80), ("a.example.com.test", 80), ("example.org", 443)]
    assert [is_listed(*place, entries) for place in allowed + refused] == [True] * 3 + [False] * 4


def test_search_speaks_to_both_engines(sites, monkeypatch):
    site, hit = sites[0], {"title": "T", "url": "https://example.com/", "snippet": "a"}

    def search(engine, path):
        return caller(tools=["search"], search={"engine": engine, "url": site.url + path})(
            "web_search", query="a&b ü", count=2
        )

    monkeypatch.delenv("BRAVE_API_KEY", raising=False)
    for engine, path, cause in (
        ("brave", "/brave", "BRAVE_API_KEY is not set"),
        ("searxng", "/closed", "search.formats"),
        ("searxng", "/else", "not searxng's JSON"),
    ):
        with pytest.raises(FusewrightError, match=cause):
            search(engine, path)
    monkeypatch.setenv("BRAVE_API_KEY", "hush")
    assert search("searxng", "/") == search("brave", "/brave") == [hit, hit]
    assert [request["query"] for request in site.seen[-2:]] == [
        {"q": "a&b ü", "format": "json"},
        {"q": "a&b ü", "count": "2"},
    ]
    assert [request["headers"].get("x-subscription-token") for request in site.seen[-2:]] == [None, "hush"]


def test_a_model_keeps_notes_only_in_its_cards_scopes():
    call = caller(tools=["memory"], memory=["agent"])
    call("remember", text="Wide tiles win.")
    assert [note["text"] for note in call("recall", query="tile")] == ["Wide tiles win."]
    for arguments, cause in (
        ({"text": "x", "scope": "team"}, "no `team` memory"),
        ({"text": "x" * 4001}, "limit is 4,000"),
    ):
        with pytest.raises(InputError, match=cause):
            call("remember", **arguments)


SERVER = str(Path(__file__).with_name("mcp_server.py"))


def test_an_mcp_server_over_stdio_is_started_on_first_use_and_again_if_it_dies(monkeypatch):
    monkeypatch.setenv("PASSED", "yes")
    monkeypatch.setenv("KEPT_BACK", "secret")
    server = {"command": sys.executable, "args": [SERVER], "env": ["PASSED"]}
    call = caller(tools=["memory"], mcp={"s": server})
    assert [call("s_environment", name=name) for name in ("PASSED", "KEPT_BACK", "FUSEWRIGHT_CALLERS")] == [
        "yes",
        "unset",
        "caller",
    ]
    for name, arguments, cause in (
        ("s_add_up", {"numbers": [1, "x"]}, "numbers.1: 'x' is not of type 'integer'"),
        ("s_fail", {"fatally": False}, "fail failed"),
        ("s_fail", {"fatally": True}, "the MCP server s failed"),
    ):
        with pytest.raises(FusewrightError, match=cause):
            call(name, **arguments)
    assert call("s_add_up", numbers=[1, 2]) == 3
    call.agent.close()

    broken = caller(tools=["memory"], mcp={"s": {"command": sys.executable, "args": ["-c", "exit('no licence')"]}})
    assert broken("recall") == []
    with pytest.raises(ToolError, match=r"mcp\.s: cannot use it: .*it said: no licence"):
        broken("s_add_up")


def test_an_mcp_server_over_http_is_offered_to_the_model_under_the_cards_rules():
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    port = free_port()
    server = {"url": f"http://127.0.0.1:{port}/mcp", "tools": ["add-up"]}
    with subprocess.Popen([sys.executable, SERVER, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_listening)
            agent = Agent(
                "a", mcp={"s": server}, waive="s", model=(model := script(("s_add_up", {"numbers": [4, 5]}), "Nine."))
            )
            agent.run("Add.")
            assert (model.offered, model.results()) == (["s_add_up"], ["9"])
            with pytest.raises(DeniedError):
                caller(mcp={"s": server}, approver=None)("s_add_up", numbers=[])
            with pytest.raises(InputError, match="approve: `s_addup` is not one of its tools"):
                caller(mcp={"s": server}, approve=["s_addup"])("s_add_up", numbers=[])
        finally:
            process.kill()
