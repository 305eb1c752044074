import contextlib
import importlib.util
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

# Set before torch is imported. Asking CUDA itself whether it is there would break forked children.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# Test processes share cores, where a spinning OpenMP thread holds up the very thread that it waits for.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Whoever runs the tests may have a collector of their own.
for _name in [name for name in os.environ if name.startswith(("OTEL_", "TRACEPARENT"))]:
    del os.environ[_name]
_HOME = tempfile.TemporaryDirectory(prefix="fusewright-tests-")
os.environ["FUSEWRIGHT_HOME"] = _HOME.name
# Builds are stored by their content, so all workers share them. The Makefile names a folder that outlasts the run.
os.environ["FUSEWRIGHT_CACHE"] = os.environ.setdefault("FUSEWRIGHT_TEST_CACHE", os.path.join(_HOME.name, "cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("no_gpu"):
        import torch

        if torch.cuda.is_available():
            pytest.skip("with a GPU, nothing is emulated")
    for marker in item.iter_markers("needs"):
        for tool in marker.args:
            if not (
                os.environ.get(tool) or shutil.which(tool) or (tool.isidentifier() and importlib.util.find_spec(tool))
            ):
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {tool}")


@pytest.fixture(scope="session", autouse=True)
def precompiled_intrinsics():
    """Every build in the tests gets what the workbench's builds do."""
    from agent_runtime.errors import UndecidedError
    from gpu_runner.settings import SHARED_HEADERS
    from gpu_runner.toolchains import DSLS

    (cache := Path(os.environ["FUSEWRIGHT_CACHE"], "test-headers")).mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(UndecidedError):  # Tests that need a compiler say so themselves.
        DSLS["cpp"].prepare("", str(cache), str(cache))
    os.environ["CPATH"] = os.pathsep.join(filter(None, [os.environ.get("CPATH"), str(cache / SHARED_HEADERS)]))


@pytest.fixture(autouse=True)
def no_compile_traces():
    """pytest gives a handler to each logger that does not propagate, and PyTorch then prints every graph."""
    logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(autouse=True)
def no_silent_fallback(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_STRICT")


@pytest.fixture(scope="session")
def runner():
    from gpu_runner.service.runner import Runner

    with Runner() as started, pytest.MonkeyPatch.context() as patch:
        # Tuning builds one batch of schedules, not all of them. The demo and the stack's own runners build them all.
        patch.setattr("gpu_runner.service.tuning.BUILD_BUDGET_S", 0)
        started.sandbox.warm_up()
        yield started


@pytest.fixture
def cli(runner, monkeypatch, capsys, tmp_path):
    """The command in this process, in an empty folder, on a runner that is already warm."""
    from fusewright.cli import main
    from tests.support.timings import fewest_repeats

    borrowed = mock.MagicMock(**{"__enter__.return_value": runner, "__exit__.return_value": False})
    fewest_repeats(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FUSEWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr("fusewright.local.Sandbox", lambda settings: None)
    monkeypatch.setattr("gpu_runner.service.runner.Runner", lambda progress, sandbox: borrowed)

    def call(*words):
        code = main([str(word) for word in words])
        return Done(code, *capsys.readouterr())

    return call


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(scope="session")
def redis_urls(tmp_path_factory):
    from tests.support.servers import redis_with_acls

    os.environ["TESTCONTAINERS_RYUK_DISABLED"] = "true"
    with redis_with_acls(tmp_path_factory.mktemp("redis")) as urls:
        yield urls


@pytest.fixture
def bus(redis_urls):
    from tests.support.servers import Bus

    with contextlib.closing(Bus(redis_urls)) as started:
        yield started


@pytest.fixture(autouse=True)
def no_real_models(monkeypatch, tmp_path_factory):
    """Neither the keys nor the settings of whoever runs the tests."""
    for name in list(os.environ):
        if re.match(
            r"ANTHROPIC_|OPENAI_|FUSEWRIGHT_(LADDER|STREAM|RECORD|REPLAY|RELAY|LOCAL_|SKILLS|MAX_|ATTEMPTS|PARALLEL|MODEL_)",
            name,
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "no-config"))


@pytest.fixture
def models(monkeypatch, tmp_path):
    """A scripted server, which the environment names as all three providers."""
    from tests.support.model_server import Clock, model_server

    monkeypatch.chdir(tmp_path)
    with model_server() as server:
        server.clock = Clock()
        for module in ("retries", "meter", "calling"):
            monkeypatch.setattr(f"agent_runtime.llm.{module}.time", server.clock)
        for name, path in (("ANTHROPIC_BASE_URL", ""), ("OPENAI_BASE_URL", "/v1"), ("FUSEWRIGHT_LOCAL_URL", "/v1")):
            monkeypatch.setenv(name, server.url + path)
        monkeypatch.setenv("FUSEWRIGHT_LADDER", "anthropic,openai,local")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "first-secret")
        monkeypatch.setenv("OPENAI_API_KEY", "second-secret")
        yield server


@pytest.fixture
def user_settings(monkeypatch, tmp_path):
    """The path of the user's own settings file, for a test to write."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/fusewright").mkdir(parents=True)
    return tmp_path / "config/fusewright/config.toml"


@pytest.fixture
def api(bus, runner, monkeypatch):
    """The HTTP server over a real Redis. `api.staff()` starts the agents and the runner on threads."""
    from tests.support.servers import served

    monkeypatch.setattr(runner.sandbox, "heartbeat", runner.sandbox.heartbeat)
    with served(bus, runner) as server:
        monkeypatch.setenv("FUSEWRIGHT_URL", server.link)
        yield server
