"""The main job and the back end run outside the checkout, from a wheel and from a git URL."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.stack
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PACKAGES = ("fusewright", "orchestrator", "gpu_runner", "agent_runtime")
BY_NAME = """
import sys, torch
assert "fusewright" not in sys.modules
x = torch.linspace(-2, 2, 64).view(4, 16)
compiled = torch.compile(lambda x: x.exp().sum(-1) * 2, backend="fusewright")
torch.testing.assert_close(compiled(x), x.exp().sum(-1) * 2)
from fusewright.backend.records import records_of
(graph,) = records_of(compiled)
assert (graph.checks, graph.fallbacks) == (1, 0), graph.reason
print(sys.modules["fusewright.backend"].__file__)
"""


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def run(*command, **options):
    return subprocess.run(
        [str(word) for word in command], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def as_wheel(source):
    run(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/*.whl"))


def as_git_url(source):
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
            *words,
            cwd=source,
        )
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, pytest.param(as_git_url, marks=pytest.mark.needs("git"))])
def test_the_installed_command_optimises_and_torch_finds_the_back_end(tmp_path, package):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "out", "dist", "__pycache__")
    )
    python, work = tmp_path / "env/bin/python", tmp_path / "work"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    # The dependencies are borrowed. Python reads no .pth file in a borrowed folder, so the checkout stays hidden.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    site.joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, *PIP, "install", "--ignore-installed", *OFFLINE, package(source), cwd=tmp_path)
    for own, installed in {**{name: name for name in PACKAGES}, "prompts": "agent_runtime/prompts"}.items():
        assert not files_under(source / own) - files_under(site / installed)
    # The borrowed folder has an entry point too, so finding the back end would not show that this one shipped.
    entries = next(site.glob("fusewright-*.dist-info/entry_points.txt")).read_text()
    assert "[torch_dynamo_backends]\nfusewright = fusewright.backend:fusewright" in entries
    shutil.rmtree(source)

    (work / "prompts").mkdir(parents=True)
    (work / "torch.py").write_text("raise SystemExit('a file in the working folder was imported')")
    shutil.copy(ROOT / "examples/bias_swiglu.py", work / "my problem.py")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    where = run(python, "-P", "-c", BY_NAME, cwd=work, env=environment)
    assert where.startswith(str(tmp_path / "env"))
    words = ["optimize", "my problem.py", "--set", "tokens=4", "--set", "width=64", "--out", "o", "--json"]
    receipt = json.loads(run(python.with_name("fusewright"), *words, cwd=work, env=environment))
    assert [gate["passed"] for gate in receipt["attempts"][0]["gates"]] == [True] * 5
    assert (work / "o/kernel.py").exists()
