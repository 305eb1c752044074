import importlib.util
import os
import shutil
import tempfile

import pytest

# Set before torch is imported. Asking CUDA itself whether it is there would break forked children.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_HOME = tempfile.TemporaryDirectory(prefix="fusewright-tests-")
os.environ["FUSEWRIGHT_HOME"] = _HOME.name
os.environ["FUSEWRIGHT_CACHE"] = os.path.join(_HOME.name, "cache")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("needs"):
        for tool in marker.args:
            if not (shutil.which(tool) or (tool.isidentifier() and importlib.util.find_spec(tool))):
                (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {tool}")


@pytest.fixture(autouse=True)
def no_silent_fallback(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")


@pytest.fixture(scope="session")
def runner():
    from gpu_runner.runner import Runner

    with Runner() as started:
        yield started
