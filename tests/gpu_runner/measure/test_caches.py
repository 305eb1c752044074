"""What a runner keeps between jobs: who can write it, and how much of it there is."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from gpu_runner.measure import baseline_cache
from gpu_runner.measure.baseline_cache import BaselineCache
from gpu_runner.sandbox.confinement import Confinement
from gpu_runner.sandbox.workspace import empty_workspace, is_spent
from gpu_runner.settings import Settings
from gpu_runner.verify.context import VerificationContext, probe_of
from tests.gpu_runner.sandbox.test_confinement import confined
from tests.support.generating import problem

HONEST = problem("x: return x.sin() * 3", "torch.rand(4, 33)")
TAMPERS = """import os
for path in {paths!r}:
    for tamper in (lambda: open(path, "ab").write(b"x"), lambda: open(path + ".new", "w"), lambda: os.remove(path)):
        try:
            tamper()
        except PermissionError:
            continue
        raise SystemExit("it changed " + path)
"""


@contextlib.contextmanager
def baselines_of(runner, prepared, source):
    prepared = prepared.model_copy(update={"problem": prepared.problem.model_copy(update={"source": source})})
    with contextlib.ExitStack() as children:
        context = VerificationContext(runner.sandbox, VerifyJob(prepared=prepared, source=""), 0, print, children, None)
        context.start_baselines()
        yield context


@confined
def test_a_problem_can_change_nothing_that_another_loads_and_its_own_builds_last(runner, sandbox):
    def built(pattern):
        return {path: path.stat().st_mtime_ns for path in Path(runner.sandbox.settings.cache).glob(pattern)}

    prepared = runner.prepare(Problem(source=HONEST, dsl="cpp"))
    with contextlib.ExitStack() as earlier:
        BaselineCache(runner.sandbox, earlier).folder_for(Problem(source="# The first gets no headers."))
        own = BaselineCache(runner.sandbox, earlier).folder_for(prepared.problem)
    with baselines_of(runner, prepared, HONEST) as context:
        context.baselines.finish()
    assert Path(own, "headers/locks").exists(), "Inductor takes a lock only for a header that it has found"
    libraries, headers = built("baselines/*/inductor/**/*.so"), built("baselines/headers-*/headers/*ch")
    assert libraries and headers and list(built("baselines/*/headers/*ch")) == list(headers)
    paths = [*map(str, [*libraries, *headers]), probe_of(runner.sandbox)]
    with baselines_of(runner, prepared, TAMPERS.format(paths=paths) + HONEST):
        pass
    with baselines_of(runner, prepared, HONEST) as context:
        context.baselines.finish()
    assert built("baselines/*/inductor/**/*.so") == libraries


@pytest.fixture
def sandbox(runner, tmp_path, monkeypatch):
    """The runner's sandbox, with a cache that no other test's worker writes to."""
    shutil.copytree(Path(probe_of(runner.sandbox)).parent, tmp_path / "probe")
    monkeypatch.setattr(runner.sandbox, "settings", dataclasses.replace(runner.sandbox.settings, cache=str(tmp_path)))
    return runner.sandbox


def use(sandbox, source, size=0, **options):
    with contextlib.ExitStack() as job:
        folder = Path(BaselineCache(sandbox, job).folder_for(Problem(source=source, **options)))
        (folder / "built").write_bytes(os.urandom(size))
    return folder


def test_the_least_recently_used_go_first_but_never_one_in_use(sandbox, monkeypatch):
    monkeypatch.setattr(baseline_cache, "MOST_BYTES", 250_000)
    with contextlib.ExitStack() as elsewhere:
        held = Path(BaselineCache(sandbox, elsewhere).folder_for(Problem(source="held")))
        (held / "built").write_bytes(os.urandom(100_000))
        first, second = use(sandbox, "a", 100_000), use(sandbox, "b", 100_000)
        assert use(sandbox, "a", 100_000, filename="renamed.py", timeout_s=5) == first
        third, huge = use(sandbox, "c", 100_000), use(sandbox, "d", 300_000)
        assert [each.exists() for each in (held, first, second, third, huge)] == [True, True, False, True, False]


def test_a_folder_too_deep_to_measure_is_removed(sandbox):
    with contextlib.ExitStack() as job:
        with contextlib.chdir(folder := BaselineCache(sandbox, job).folder_for(Problem(source="deep"))):
            for _ in range(2100):
                os.mkdir("d")
                os.chdir("d")
        assert os.path.exists(folder)
    assert not os.path.exists(folder)


def test_no_build_outlives_its_job_where_only_a_container_confines_files(sandbox, monkeypatch):
    assert use(sandbox, "a").exists()
    monkeypatch.setattr(sandbox, "confinement", Confinement(has_seccomp=True, container=True))
    assert not use(sandbox, "a").exists()


def test_a_workspace_is_measured_against_its_own_limit_and_emptied_without_following_links(tmp_path, monkeypatch):
    (workspace := tmp_path / "workspace").mkdir()
    (tmp_path / "kept").write_bytes(os.urandom(1 << 20))
    (workspace / "link").symlink_to(tmp_path)
    monkeypatch.setenv("FUSEWRIGHT_WORKSPACE", str(workspace))
    monkeypatch.setenv("FUSEWRIGHT_WORKSPACE_SIZE", "1Mi")
    empty_workspace(Settings.from_environment())
    assert (workspace / "link").exists(), "only a container of the stack's is emptied"
    monkeypatch.setenv("FUSEWRIGHT_DISPOSABLE", "1")
    settings = Settings.from_environment()
    assert not is_spent(settings)
    (workspace / ".cache").mkdir()
    (workspace / ".cache/built").write_bytes(os.urandom(800_000))
    assert is_spent(settings)
    empty_workspace(settings)
    assert os.listdir(workspace) == [] and (tmp_path / "kept").exists()
