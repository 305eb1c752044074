"""The fleet file as people write it, and the proxy's list of hosts."""

import re
from pathlib import Path

import pytest

from agent_runtime.errors import InputError
from orchestrator.backends.docker import has_gpus
from orchestrator.egress import allowed_patterns
from orchestrator.fleet.spec import DEFAULT_FLEET, read_fleet

ROOT = Path(__file__).parent.parent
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
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace("    ", "\t").encode(),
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


def test_gpus_are_asked_for_only_where_the_engine_has_them():
    engines = [
        {"Runtimes": {"runc": {}}},
        {"Runtimes": {"nvidia": {}}},
        {"DiscoveredDevices": [{"ID": "nvidia.com/gpu=0"}]},
    ]
    assert list(map(has_gpus, engines)) == [False, True, True]
