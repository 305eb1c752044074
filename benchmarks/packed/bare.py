"""Makes an environment with only torch and a wheel, and runs scripts there with no compiler, network or writing."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FIND = """import importlib.metadata as metadata, json, re, sys
found, waiting, seen = set(), sys.argv[1:], set()
while waiting:
    if (name := waiting.pop().lower()) not in seen:
        seen.add(name)
        for each in metadata.distributions(name=name):
            tops = {file.parts[0] for file in each.files or ()} - {"..", "__pycache__"}
            found |= {str(each.locate_file(top)) for top in tops if not top.endswith(".pth")}
            needed = [line for line in each.requires or () if name.startswith("cuda") or "extra ==" not in line]
            waiting += [re.match(r"[\\w.-]+", line)[0] for line in needed]
print(json.dumps(sorted(found)))
"""
_CONFINED = """import json, os, sys
from gpu_runner.sandbox.confinement import Confinement
from gpu_runner.settings import Settings
Confinement.required_by(Settings.from_environment()).enter(["/"], ["/dev/null"])
os.execve(sys.argv[2], sys.argv[2:], json.loads(sys.argv[1]))
"""
_CHECKS = """import importlib.util, os, shutil, tempfile
assert not importlib.util.find_spec("fusewright"), "Fusewright is installed"
assert not any(map(shutil.which, ("c++", "g++", "cc", "gcc", "clang"))), "a compiler is on PATH"
for _folder in (os.path.expanduser("~"), "/tmp", os.getcwd()):
    try:
        tempfile.TemporaryFile(dir=_folder).close()
    except OSError:
        continue
    raise AssertionError(f"{_folder} can be written")
"""


def make_environment(python: str, folder: Path, wheels: Sequence[Path], others: Sequence[str] = ()) -> Path:
    """Returns the new environment's Python. Torch, `others` and what they require are links to those of `python`."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for path in json.loads(subprocess.check_output([python, "-c", _FIND, "torch", *others])):
        if not os.path.lexists(site / Path(path).name):
            (site / Path(path).name).symlink_to(path)
    own = folder / "bin" / "python"
    install = ["install", "--quiet", "--no-index", "--no-deps", "--disable-pip-version-check", *map(str, wheels)]
    subprocess.run([sys.executable, "-m", "pip", "--python", own, *install], check=True)
    return own


def run_bare(python: Path, script: str, *arguments: str, **variables: str) -> Any:
    """Runs a script in such an environment, and returns the JSON on its last line."""
    (home := python.parents[1] / "home").mkdir(exist_ok=True)
    kept = {name: os.environ[name] for name in ("OMP_NUM_THREADS",) if name in os.environ}
    environment = {"PATH": str(python.parent), "HOME": str(home), "FUSEWRIGHT_STRICT": "1", **kept, **variables}
    command = [sys.executable, "-c", _CONFINED, json.dumps(environment), str(python), "-I", "-c", _CHECKS + script]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the script failed in {python}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
