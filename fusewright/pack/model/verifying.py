"""Has a confined process load a packed model with one instruction set, and check each of its graphs."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from agent_runtime.errors import UndecidedError

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

GRAPH_LIMIT_S = 900
# The sandbox's own children cannot import the back end, whose rule judges a graph. This one is confined as they are.
_START = """import importlib.machinery, importlib.util, json, pathlib, sys
root, folder, isa, names, confinement, readable = json.loads(sys.argv[1])
for name in ("agent_runtime", "gpu_runner", "orchestrator", "fusewright"):
    spec = importlib.machinery.PathFinder.find_spec(name, [root])
    spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    readable.append(f"{root}/{name}")
from gpu_runner.sandbox.confinement import Confinement, paths
Confinement(*confinement).enter([*readable, *paths.of_python()], [folder, *paths.writable()])
from fusewright.model.export.checking import main
main(pathlib.Path(folder), isa, names)"""


class Finding(NamedTuple):
    graph: str
    passed: bool | None
    """None means that the check decided nothing."""
    detail: str
    called: Sequence[str] = ()
    """The libraries that ran, by their paths in the package."""


def verify(
    runner: "Runner", files: Mapping[str, bytes | str], descriptions: Mapping[str, str], isa: str
) -> list[Finding]:
    """Returns a finding for each graph in `descriptions`, up to the first that ends the process."""
    from gpu_runner.sandbox.confinement import paths
    from gpu_runner.sandbox.environment import child_environment
    from gpu_runner.sandbox.processes import PACKAGES

    staged = {f"package/{name}": data for name, data in files.items()}
    staged |= {f"{name}.json": text for name, text in descriptions.items()}
    with runner.sandbox.folder() as scratch:
        folder, names, sandbox = Path(scratch).resolve(), list(descriptions), runner.sandbox
        for name, data in staged.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        request = PACKAGES, str(folder), isa, names, astuple(sandbox.confinement), paths.readable(sandbox.settings)
        own = {"HOME": str(folder), "TMPDIR": str(folder), "TORCHINDUCTOR_CACHE_DIR": str(folder)}
        own |= {"FUSEWRIGHT_ISA": isa, "FUSEWRIGHT_STRICT": "0", "CXX": "false"}
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-c", _START, json.dumps(request)],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=folder,
                env=child_environment() | own,
                timeout=GRAPH_LIMIT_S * len(names),
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise UndecidedError(f"checking the {isa} libraries took more than {error.timeout:g} s") from None
        written = folder / f"{isa}.jsonl"
        lines = written.read_text(encoding="utf-8").splitlines() if written.exists() else []
    findings = [Finding(**json.loads(line)) for line in lines]
    if len(findings) == len(names):
        return findings
    if -done.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT):
        crash = f"its process was killed by {signal.Signals(-done.returncode).name}"
        return [*findings, Finding(names[len(findings)], False, crash)]
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    raise UndecidedError(f"the {isa} libraries could not be checked: {last[:400]}")
