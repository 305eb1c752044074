"""Saves the tutorial's files and types its commands, in order, with a real model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.needs("FUSEWRIGHT_PYTHON_TRANSFORMERS")]
FIGURE = r"\d[\d.]*x"


def test_the_tutorial_leads_from_a_profile_to_an_installed_wheel(tmp_path):
    tools = [Path(os.environ["FUSEWRIGHT_PYTHON_TRANSFORMERS"], "bin"), Path(sys.executable).parent]
    environment = os.environ | {
        "PATH": os.pathsep.join(map(str, [*tools, os.environ["PATH"]])),
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "installed"), str(ROOT)]),
        "PIP_TARGET": str(tmp_path / "installed"),
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
    }
    page, printed, compared = (ROOT / "docs/tutorial.md").read_text(), "", 0
    for block in re.finditer(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        language, text = block.groups()
        if language == "python":
            name = re.findall(r"[Ss]ave (?:this|it) as `(\w+\.py)`", page[: block.start()])[-1]
            (tmp_path / name).write_text(text)
        elif language == "sh":
            if "serve.py" in text:  # From here on, only the wheel has the function and its kernel.
                (tmp_path / "norms.py").unlink()
                environment |= {"CXX": "false", "FUSEWRIGHT_CACHE": str(tmp_path / "empty")}
            done = subprocess.run(["bash", "-ec", text], cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed = " ".join(done.stdout.split())
        else:
            # Times, and the instruction sets that can be verified, depend on the machine.
            lines = [" ".join(line.split()) for line in text.splitlines()]
            wanted = [
                line.partition(",")[0] if re.search(FIGURE, line) else line for line in lines if "avx" not in line
            ]
            assert [line for line in wanted if line not in printed] == [], printed
            compared += 1
    assert compared == 4
