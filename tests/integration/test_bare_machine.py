"""Rehearses `make test-gpu` in a Python that has torch, Triton and pytest, and neither pip nor Fusewright."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.paths import ROOT

pytestmark = [pytest.mark.stack, pytest.mark.needs("make", "triton")]


def with_what_they_need(names):
    found, pending = {}, [Requirement(name) for name in names]
    while pending:
        wanted = pending.pop()
        distribution = importlib.metadata.distribution(wanted.name)
        if (key := (distribution.name, frozenset(wanted.extras))) not in found:
            found[key] = distribution
            pending += [
                need
                for need in map(Requirement, distribution.requires or ())
                if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras))
            ]
    return found.values()


def bare_python(folder):
    """Returns the Python, and the folders that its links lead to."""
    venv.create(folder, symlinks=True)
    site, linked = Path(sysconfig.get_path("purelib", "venv", {"base": folder})), set()
    for distribution in with_what_they_need(["torch", "triton", "pytest"]):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
                linked.add(str(distribution.locate_file(top)))
    return folder / "bin/python", linked


def test_a_bare_machine_collects_the_gpu_tests_and_checks_a_kernel(tmp_path):
    python, linked = bare_python(tmp_path / "bare")
    environment = {name: os.environ[name] for name in ("PATH", "HOME", "FUSEWRIGHT_CACHE")}
    environment["FUSEWRIGHT_READABLE"] = os.pathsep.join(linked)
    wheels, kept = f"WHEELS={tmp_path}/wheels", tmp_path / "kept"

    def a_slice():
        words = [f"PYTHON={python}", wheels, f"OUT={tmp_path}/returned", f"ARGS=--rehearse --only smoke --out {kept}"]
        return subprocess.run(["make", "test-gpu", *words], cwd=ROOT, env=environment, capture_output=True, text=True)

    assert "pydantic is not installed; run `make gpu-wheels`" in a_slice().stderr
    machine = [f"GPU_PYTHON={sysconfig.get_python_version()}", f"GPU_MACHINE={os.uname().machine}"]
    subprocess.run(["make", "gpu-wheels", f"PYTHON={sys.executable}", wheels, *machine], cwd=ROOT, check=True)
    assert sum(wheel.stat().st_size for wheel in (tmp_path / "wheels").iterdir()) < 40e6

    done = a_slice()
    assert done.returncode == 0, done.stderr + (kept / "results.md").read_text()
    returned = tmp_path / "returned/kept"
    assert sorted(file.name for file in returned.iterdir()) == ["details.zip", "results.json", "results.md"]
    steps = json.loads((returned / "results.json").read_text())["steps"]
    files = {test.partition("::")[0] for test in steps["smoke/collection"]["collected"]}
    assert {"tests/gpu_runner/verify/test_gates_on_gpu.py", "tests/fusewright/model/test_campaign.py"} < files
    with zipfile.ZipFile(returned / "details.zip") as details:
        receipt = json.loads(details.read("smoke/optimize/out/receipt.json"))
        assert b"@triton.jit" in details.read("smoke/optimize/out/kernel.py")
    assert (receipt["outcome"], receipt["evidence"]) == ("kernel", "emulated")
    assert "from problems/add_rmsnorm" in done.stdout

    assert a_slice().returncode == 0
    assert json.loads((kept / "results.json").read_text())["steps"] == steps, "it repeated a finished step"
