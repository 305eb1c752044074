"""The child that finds a kernel's C++ and compiles it for a package. The kernel may be anyone's code."""

import contextlib
import hashlib
import os
import subprocess
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from agent_runtime.contracts.problem import Problem
from gpu_runner.compiler.runtime.build import _compiler
from gpu_runner.problem.loading import kernel_factory, load_problem, run_module

_recorded: list[tuple[list[str], str]] = []


class _Unbuilt(types.SimpleNamespace):
    """A library that has every function, each of which does nothing."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, lambda *_: 0)


def record(units: list[str], helpers: str) -> _Unbuilt:
    """Takes the place of a module's builder."""
    _recorded.append((list(units), helpers))
    return _Unbuilt()


class Packer:
    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder

    def sources(self, source: str, filename: str, problem: str | None) -> list[tuple[list[str], str]]:
        """Imports a module whose builder is `record`. With a problem it calls the kernel too, which may build late."""
        if problem is None:
            run_module(source, filename, self.folder)
            return _recorded
        loaded = load_problem(given := Problem.model_validate_json(problem), self.device, self.folder)
        model = kernel_factory(source, filename, given, self.device, self.folder)(loaded.packed_init_args())
        with contextlib.suppress(Exception):  # Its results are never written, so it may stumble over them.
            model(*loaded.judged_inputs(0))
        return _recorded

    def link(self, compiler: list[str], units: list[str], helpers: str) -> torch.Tensor | str:
        """Returns a library's bytes, or the compiler's first error. Objects are shared with the earlier calls."""
        usual = _compiler()
        command = [*compiler, *usual[usual.index("-std=c++17") :], "-fPIC", "-Werror=return-type"]
        objects = {unit: self._path(command, unit, ".o") for unit in units}
        missing = [unit for unit, path in objects.items() if not os.path.exists(path)]
        library, header = os.path.join(self.folder, "library.so"), self._path(command, helpers, ".h")

        def compile_unit(unit: str) -> None:
            shortcut = ["-include", header] if os.path.exists(header) and unit.startswith(helpers) else []
            _run([*command, *shortcut, "-c", "-x", "c++", "-", "-o", objects[unit]], unit)

        try:
            if helpers and len(missing) > 3 and not os.path.exists(header):
                Path(header).write_text(helpers)  # Parsing the helpers takes longer than a small kernel does.
                _run([*command, "-x", "c++-header", header])
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                list(pool.map(compile_unit, missing))
            # Without -fopenmp the library names no libgomp, and so uses the one that torch has loaded.
            _run([*compiler, "-shared", "-s", "-Wl,--as-needed", *objects.values(), "-o", library])
        except subprocess.CalledProcessError as error:
            lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
            return str(next((line for line in lines if "error" in line), lines[0])[:300])
        return torch.frombuffer(bytearray(Path(library).read_bytes()), dtype=torch.uint8)

    def _path(self, command: list[str], text: str, suffix: str) -> str:
        return os.path.join(self.folder, hashlib.sha256(repr((command, text)).encode()).hexdigest()[:32] + suffix)


def _run(command: list[str], text: str = "") -> None:
    subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=True)
