"""The child that finds a kernel's C++ and compiles it for a package. The kernel may be anyone's code."""

import contextlib
import copy
import hashlib
import importlib
import json
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from agent_runtime.contracts.problem import Problem
from gpu_runner.compiler.runtime.build import _compiler
from gpu_runner.problem.keywords import split
from gpu_runner.problem.loading import Loaded, construct, kernel_factory, load_problem, run_module
from gpu_runner.service.packing.describing import Call, NoOperatorError, describe
from gpu_runner.service.packing.trial import require_alike, try_operator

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

    def describe(self, problem: str) -> tuple[str | None, str]:
        """Returns the operator's description as JSON, or None and the reason. It runs only the reference."""
        loaded = load_problem(Problem.model_validate_json(problem), self.device, self.folder)
        try:
            return json.dumps(describe(loaded.model(), _calls(loaded))), ""
        except NoOperatorError as error:
            return None, str(error)

    def try_out(self, folder: str, package: str, name: str, problem: str) -> dict[str, str]:
        """Imports the package and calls a kernel as a user would. Returns the operator's schema, and any faults."""
        given, started = Problem.model_validate_json(problem), list[str]()
        # A problem's own files must be offered before anything imports them. A live module's pickle comes after the
        # package instead, since it adds the user's folders to the path, and those would hide what the package carries.
        early = None if given.live else load_problem(given, self.device, self.folder)
        events = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
        sys.addaudithook(lambda event, args: started.append(str(args[0])[:80]) if event in events else None)
        sys.path.insert(0, folder)
        packed = importlib.import_module(f"{package}.{name}")
        during_import = started[:]
        loaded = early or load_problem(given, self.device, self.folder)
        original, calls = loaded.model(), _calls(loaded)
        started[:] = during_import  # What the problem's own code starts is not the package's doing.
        if not loaded.problem.live:
            module = construct(packed.ModelNew, loaded.init_args(), self.device, loaded.problem)
        elif packed.ABOUT["kind"] == "module":
            module = packed.wrap(original)
        elif packed.ABOUT["origin"]:
            require_alike(getattr(packed, name).__wrapped__, original.function, calls)
            module = getattr(packed, name).module
        else:
            module = packed.wrap(original.function).module
        for args, kwargs in copy.deepcopy(calls):
            module.forward(*args, **kwargs)
        found = {"started": next(iter(started), "")}
        return found | (try_operator(packed, module, calls, loaded.problem.backward) if packed.op else {})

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


def _calls(loaded: Loaded) -> list[Call]:
    """Returns every example call: a problem's own and listed inputs, or a live module's calls."""
    problem, cases = loaded.problem, [loaded.inputs(0), *loaded.listed_inputs(0)]
    if live := problem.live:
        others = (live.model_copy(update={"call": number + 1}) for number in range(len(live.calls)))
        cases += [load_problem(problem.model_copy(update={"live": o}), loaded.device, "").inputs(0) for o in others]
    return [(list(args), kwargs) for args, kwargs in map(split, cases)]


def _run(command: list[str], text: str = "") -> None:
    subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=True)
