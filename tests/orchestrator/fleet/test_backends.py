"""Which GPUs each runner gets, and the log that outlives a process. Docker is its real SDK, with no engine."""

from unittest import mock

import docker
import pytest

from orchestrator.fleet.backends.base import BackendError, remove_all
from orchestrator.fleet.backends.docker import DockerBackend
from orchestrator.fleet.backends.exits import MOST_LOG_BYTES, LogFile, exit_cause
from orchestrator.fleet.backends.gpus import GpuAssignments
from orchestrator.fleet.backends.process import ProcessBackend
from orchestrator.fleet.spec import Deployment
from orchestrator.settings import ReplicaUrls
from tests.support.servers import eventually

URLS = ReplicaUrls("redis://agent", "redis://runner")
RUNTIME = {"Runtimes": {"nvidia": {}}}
CDI = {"DiscoveredDevices": [{"ID": f"nvidia.com/gpu={name}"} for name in ("0", "1", "2", "GPU-a", "all")]}


def runner(**limits):
    return Deployment(type="runner", team="a", limits=limits)


class Engine(docker.APIClient):
    def __init__(self, facts, monkeypatch):
        super().__init__("tcp://127.0.0.1:1", version="1.41")
        self.facts, self.made, self.start = facts, {}, mock.Mock()
        monkeypatch.setattr(docker, "from_env", lambda: mock.Mock(api=self))

    def info(self):
        return {"MemTotal": 1 << 34, "NCPU": 4} | self.facts

    def create_container_from_config(self, config, *_):
        self.made[name := config["Labels"]["fusewright.replica"]] = config
        return {"Id": name}

    def containers(self, **_):
        return [{"Id": name, "State": "running", "Labels": made["Labels"]} for name, made in self.made.items()]

    def remove_container(self, name, **_):
        del self.made[name]

    def gpus(self):
        requests = {name: made["HostConfig"].get("DeviceRequests") or [] for name, made in self.made.items()}
        assert not any(request["Count"] for each in requests.values() for request in each)
        return {name: [gpu for request in each for gpu in request["DeviceIDs"]] for name, each in requests.items()}


def test_each_container_has_its_own_gpus_and_its_replacement_the_same(monkeypatch):
    engine, wanted = Engine(RUNTIME, monkeypatch), ["one", "two", "three", "new"]
    backend = DockerBackend(URLS)
    for name, limits in (("one", {}), ("two", {"gpus": 2}), ("three", {"gpus": 1}), ("cpu", {"gpus": 0})):
        backend.launch(name, runner(**limits), "")
    assert engine.gpus() == {"one": ["0"], "two": ["1", "2"], "three": ["3"], "cpu": []}
    adopter = DockerBackend(URLS, GpuAssignments(lambda: wanted))
    remove_all(adopter)
    wanted.remove("two")
    adopter.list()
    for name in ("new", "three", "one"):
        adopter.launch(name, runner(), "")
    assert engine.gpus() == {"one": ["0"], "new": ["1"], "three": ["3"]}


def test_more_runners_than_the_engine_lists_gpus_is_an_error(monkeypatch):
    engine = Engine(CDI, monkeypatch)
    backend = DockerBackend(URLS)
    backend.launch("one", runner(gpus=2), "")
    backend.launch("two", runner(), "")
    with pytest.raises(BackendError, match=r"more runners than GPUs.*0 of 3 are free.*two has 2"):
        backend.launch("three", runner(), "")
    assert engine.gpus() == {"one": ["nvidia.com/gpu=0", "nvidia.com/gpu=1"], "two": ["nvidia.com/gpu=2"]}


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("nvidia-container-cli: device error: 1: unknown device", "more runners than GPUs"),
        ("no network", "^Docker says"),
    ],
)
def test_a_refused_container_never_falls_back_to_the_cpu(monkeypatch, said, cause):
    engine = Engine(RUNTIME, monkeypatch)
    backend = DockerBackend(URLS)
    backend.launch("one", runner(), "")
    engine.start.side_effect = [docker.errors.APIError("", explanation=said), None]
    with pytest.raises(BackendError, match=f"{cause}.*{said}"):
        backend.launch("two", runner(), "")
    assert engine.gpus() == {"one": ["0"]}


def test_an_engine_with_no_gpus_is_asked_for_none(monkeypatch):
    engine = Engine({"Runtimes": {"runc": {}}}, monkeypatch)
    DockerBackend(URLS).launch("one", runner(), "")
    assert engine.gpus() == {"one": []}


@pytest.mark.parametrize(("visible", "gpus"), [(None, ["GPU-a-1", "GPU-b-2"]), ("3, 1,-1,2", ["3", "1"])])
def test_each_runner_process_sees_its_own_gpu(tmp_path, monkeypatch, visible, gpus):
    (smi := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-a-1)'\necho 'GPU 1: NVIDIA H100 (UUID: GPU-b-2)'"
    )
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    code = "import os; print('sees', os.environ['CUDA_VISIBLE_DEVICES'])"
    monkeypatch.setattr("orchestrator.fleet.backends.process.arguments", lambda *_: ["-S", "-c", code])

    def launched(backend, name, **limits):
        backend.launch(name, runner(**limits), "")
        eventually(lambda: not backend.list()[name].running)
        return backend.output(backend.list()[name]).removeprefix("sees").strip()

    first = ProcessBackend(tmp_path, URLS)
    assert [launched(first, "one"), launched(first, "two"), launched(first, "cpu", gpus=0)] == [*gpus, ""]
    remove_all(adopter := ProcessBackend(tmp_path, URLS))
    with pytest.raises(BackendError, match="more runners than GPUs"):
        launched(adopter, "three")
    assert launched(adopter, "two") == gpus[1]


def test_a_log_is_bounded_and_an_earlier_lifes_last_line_is_not_blamed(tmp_path):
    log = LogFile(tmp_path / "a.log")
    with log.open() as file:
        file.write(b"chatter\n" * (MOST_LOG_BYTES // 8))
        log.trim()
        file.write(b"Error: \x1b[31mthe cause\n")
    assert exit_cause(1, log.tail()) == r"it exited with status 1: Error: \x1b[31mthe cause"
    log.open().close()
    assert exit_cause(-11, log.tail()) == "it was killed by signal 11 (SIGSEGV)"
    assert "the cause" in log.path.read_text() and log.path.stat().st_size < MOST_LOG_BYTES / 5


def test_a_restart_of_the_orchestrators_pod_is_recorded_once(monkeypatch):
    from lightkube.resources.core_v1 import Pod

    from orchestrator.fleet.orchestrator_pods import OrchestratorPods

    monkeypatch.setattr("orchestrator.fleet.orchestrator_pods.POLL_S", 0)
    pods = OrchestratorPods(mock.Mock(), mock.Mock())
    for restarts, reason in ((3, "Error"), (4, "OOMKilled"), (4, "OOMKilled"), (5, "Error")):
        ended = {"terminated": {"exitCode": 1, "reason": reason, "message": "a log\nits end\n"}}
        container = {
            "name": "",
            "image": "",
            "imageID": "",
            "ready": True,
            "restartCount": restarts,
            "lastState": ended,
        }
        pod = Pod.from_dict({"metadata": {"uid": "a"}, "status": {"containerStatuses": [container]}})
        pods.backend.client.list.return_value = [pod]
        pods.note_exits()
    causes = [call.args[1] for call in pods.journal.note_exit.call_args_list]
    assert causes == ["it ran out of memory", "it exited with status 1: its end"]
