"""The fleet file as people write it, the settings beside it, and the proxy's list of hosts."""

import re

import pytest
import yaml

from agent_runtime.errors import InputError
from agent_runtime.llm.settings import VARIABLES
from orchestrator.egress import allowed_patterns
from orchestrator.fleet.backends.agent_settings import AgentSettings
from orchestrator.fleet.spec import DEFAULT_FLEET, read_fleet
from tests.support.paths import ROOT

CLEAN = """# Größe
teams:
  no:
    deployments:
      - type: kernel-gen
        replicas: {min: 1, max: 3}
        limits: {memory: 256MB, cpus: 0.5}
agents:
  second-opinion: {type: verifier}
"""


def read(tmp_path, data):
    (tmp_path / "fleet.yaml").write_bytes(data)
    return read_fleet(tmp_path / "fleet.yaml").deployments()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(": ", ":\u00a0").encode(),
        CLEAN.replace("kernel-gen", "Kernel_Gen").replace("256MB", "256 mb").replace("3}", "'3'}").encode(),
        ("---\n" + CLEAN + "limits:\n").encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, data):
    found = read(tmp_path, data)
    assert [name for d in found.values() for name in d.replica_names(2)] == [
        "no-kernel-gen-1",
        "no-kernel-gen-2",
        "second-opinion",
    ]
    assert (found["no-kernel-gen"].replicas.max, found["no-kernel-gen"].limits.memory) == (3, 256_000_000)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        (CLEAN.replace("  ", "\t"), "line 3: YAML does not allow a tab here; use spaces"),
        (CLEAN.replace("    ", "\t"), "line 4: YAML does not allow a tab here; use spaces"),
        (CLEAN + "  broken: [", "line 10"),
        (CLEAN + "agents: {}", "line 10: `agents` is given twice"),
        (CLEAN.replace("replicas", "replica"), "deployments.0.replica: Extra inputs"),
        (CLEAN.replace("kernel-gen", "poet"), "unknown type 'poet'"),
        (CLEAN.replace("min: 1", "min: 4"), "min 4 is above max 3"),
        (CLEAN.replace("max: 3", "max: 3000"), "less than or equal to 200"),
        (CLEAN.replace("256MB", "lots"), "not a size"),
        (CLEAN.replace("second-opinion", "planner"), "kept for a pool"),
        (CLEAN.replace("second-opinion", "a.b"), "is not a name"),
        (CLEAN.replace("verifier}", "verifier, replicas: 2}"), "stands alone"),
        (CLEAN.replace("agents:", "      - type: kernel-gen\nagents:"), "no-kernel-gen is declared twice"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=rf"fleet\.yaml.*{re.escape(cause)}"):
        read(tmp_path, text.encode())


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_the_way_to_save_it(tmp_path, encoding):
    with pytest.raises(InputError, match=r"fleet\.yaml is not UTF-8.*save it as UTF-8"):
        read(tmp_path, CLEAN.encode(encoding))


def test_compose_and_up_start_the_same_fleet():
    assert read_fleet(ROOT / "deploy/fleet.yaml") == DEFAULT_FLEET


def test_the_manuals_example_is_valid(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/stack.md").read_text(), re.DOTALL)[1]
    assert "second-opinion" in read(tmp_path, example.encode())


def test_allowed_hosts_match_whole_names():
    patterns = allowed_patterns(" API.example.com, https://llm.example.net:8443/v1 *.example.org,")
    hosts = [
        "api.example.com",
        "llm.example.net",
        "a.example.org",
        "api.example.com.test",
        "apixexample.com",
        "example.org",
    ]
    assert [any(re.search(p, host) for p in patterns) for host in hosts] == [True] * 3 + [False] * 3
    with pytest.raises(InputError, match="not a host name"):
        allowed_patterns(".*")


CAPPED = "[models.budget]\ntokens = 1000\n"


@pytest.fixture
def deploy(tmp_path):
    (tmp_path / "fleet.yaml").write_text("teams: {}")
    (tmp_path / "fusewright.toml").write_text(CAPPED)
    (tmp_path / "agents.env").write_bytes(b"\xef\xbb\xbf# Secrets\r\nexport A='x # y' # why\r\nB=\r\nC=${A}\r\n")
    settings = AgentSettings(tmp_path, {"OPENAI_API_KEY": "live"})
    assert (settings.follow(), settings.for_own_agents) == ([], {"A": "x # y", "B": "", "C": "${A}"})
    return settings


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        ("fusewright.toml", lambda path: path.mkdir(), "Is a directory"),
        ("fusewright.toml", lambda path: path.symlink_to("/no/such/file"), "links to"),
        ("fusewright.toml", lambda path: path.write_text("[models"), "Expected"),
        ("fusewright.toml", lambda path: path.write_text(CAPPED.replace("budget", "budgit")), "budgit"),
        ("fusewright.toml", lambda path: path.write_text(CAPPED.replace("1000", "-1")), "budget.tokens"),
        ("fusewright.toml", lambda path: path.write_text(CAPPED, "utf-16-le"), "not UTF-8"),
        ("fusewright.toml", lambda path: path.write_text("[models]\nrecord = 'lost'"), "FUSEWRIGHT_RECORD"),
        ("agents.env", lambda path: path.mkdir(), "Is a directory"),
        ("agents.env", lambda path: path.write_text("A=1\nB: secret"), "line 2"),
        ("agents.env", lambda path: path.write_text("A=1\r\n\r\n\r\nsecret"), "line 4"),
        ("agents.env", lambda path: path.write_text('A="secret\nB=2'), "line 1"),
    ],
)
def test_settings_that_cannot_be_used_are_a_fault_and_the_cap_stays(deploy, name, spoil, cause):
    before = deploy.for_agents, deploy.for_own_agents
    (deploy.folder / name).unlink()
    spoil(deploy.folder / name)
    (fault,) = deploy.follow()
    assert name in fault and cause in fault and "secret" not in fault.replace(str(deploy.folder), "")
    assert (deploy.for_agents, deploy.for_own_agents) == before
    assert AgentSettings(deploy.folder, {}).follow() == [fault]


def test_a_cap_outlasts_an_emptied_or_lost_file_until_it_is_cleared_on_purpose(deploy):
    file = deploy.folder / "fusewright.toml"
    for spoil in (lambda: file.write_text("\n"), file.unlink, (deploy.folder / "fleet.yaml").unlink):
        spoil()
        assert "empty or missing" in deploy.follow()[0] and CAPPED in deploy.for_agents.values()
    assert "check FUSEWRIGHT_DEPLOY" in AgentSettings(deploy.folder, {}).follow()[0]
    file.write_text("[models]")
    assert deploy.follow() == [] and CAPPED not in deploy.for_agents.values()


def test_compose_passes_on_every_limit():
    passed = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["reconciler"]["environment"]
    assert {variable for variable, name in VARIABLES.items() if name.startswith(("budget.", "ladder"))} <= set(passed)
