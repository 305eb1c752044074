"""Finds a module's C++ and builds it for each instruction set. Both happen in the sandbox."""

import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.errors import InputError, UndecidedError
from fusewright.pack.rewriting import has_builder, recording_source

if TYPE_CHECKING:
    from gpu_runner.service.runner import Runner

ISAS = ("avx2", "avx512", "neon")
MACHINES = {"avx2": "x86_64", "avx512": "x86_64", "neon": "aarch64"}
_FLAGS = {"avx2": "-march=haswell", "avx512": "-march=skylake-avx512", "neon": "-march=armv8-a"}
IMPORT_LIMIT_S, COMPILE_LIMIT_S = 180, 1800


@dataclass(frozen=True)
class Library:
    units: tuple[str, ...]
    helpers: str = ""
    """The text that most units start with, which is worth precompiling."""

    @property
    def key(self) -> str:
        """The name by which the shipped loader looks for it."""
        return sha256("\0".join(self.units))[:16]


@dataclass
class Built:
    files: dict[str, bytes] = field(default_factory=dict)
    """The libraries, each as `ISA/KEY.so`."""
    missing: dict[str, str] = field(default_factory=dict)
    """Why an instruction set has none."""
    compilers: dict[str, str] = field(default_factory=dict)
    """The compiler's version, for each instruction set that was built."""


def runnable() -> list[str]:
    """Returns the instruction sets that this CPU can run, widest first."""
    from fusewright.pack.shipped.loader import _runnable_isas  # Late, since it imports torch.

    return _runnable_isas()


def collect(runner: "Runner", source: str, filename: str, problem: Problem | None = None) -> list[Library]:
    """Returns the libraries that a module builds when it is imported, and, given its problem, when it is called."""
    from gpu_runner.sandbox.processes import ChildError
    from gpu_runner.verify.context import readable_for

    if not has_builder(source):
        return []
    with runner.sandbox.child("packer", "cpu", IMPORT_LIMIT_S, readable_for(problem) if problem else ()) as child:
        child.decides = False
        try:
            found = child.call("sources", recording_source(source), filename, problem and problem.model_dump_json())
            return list(dict.fromkeys(Library(tuple(map(str, units)), str(helpers)) for units, helpers in found))
        except (ChildError, TypeError, ValueError) as error:
            raise InputError(f"{filename} cannot be imported: {error}") from None


def build(
    runner: "Runner",
    libraries: Sequence[Library],
    isas: Sequence[str] = ISAS,
    progress: Callable[[str], None] = lambda _: None,
) -> Built:
    """Builds every library for each instruction set. A set for which one of them fails gets none."""
    from gpu_runner.sandbox.processes import ChildError

    built = Built()
    for isa in isas if libraries else ():
        if not (found := _gcc_for(isa, runner.sandbox.settings.compiler)):
            built.missing[isa] = f"no GCC for it is installed (it needs {MACHINES[isa]}-linux-gnu-g++ on PATH)"
            continue
        files = {}
        with runner.sandbox.child("packer", "cpu", COMPILE_LIMIT_S) as child:
            for number, library in enumerate(libraries, 1):
                progress(f"building for {isa}" + (f": library {number} of {len(libraries)}" * (len(libraries) > 1)))
                try:
                    made = child.call("link", [*found[0], _FLAGS[isa]], list(library.units), library.helpers)
                except ChildError as error:
                    raise UndecidedError(f"the {isa} library could not be built: {error}") from None
                if isinstance(made, str):
                    built.missing[isa] = f"its C++ does not compile for {isa}: {made}"
                    break
                files[f"{isa}/{library.key}.so"] = made.numpy().tobytes()
            else:
                built.files |= files
                built.compilers[isa] = found[1]
    return built


def _gcc_for(isa: str, own: str) -> tuple[list[str], str] | None:
    """Returns a command and its version. Clang will not do: its code calls an OpenMP runtime that torch lacks."""
    native = [shlex.split(own), ["g++"]] if MACHINES[isa] == platform.machine() else []
    for command in (*native, [f"{MACHINES[isa]}-linux-gnu-g++"]):
        if command and shutil.which(command[0]):
            asked = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
            if not asked.returncode and "clang" not in asked.stdout:
                return command, asked.stdout.partition("\n")[0]
    return None
