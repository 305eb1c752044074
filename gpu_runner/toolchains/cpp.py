"""The toolchain for C++ with OpenMP, which a kernel compiles on first import and calls through ctypes."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from functools import cache

from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.backends.base import RUNTIME, Support, copied_from
from gpu_runner.compiler.backends.building import WITH_A_COMPILER
from gpu_runner.compiler.backends.cpp.library import library_for
from gpu_runner.compiler.backends.surroundings import copied, joined
from gpu_runner.settings import SHARED_HEADERS, Settings
from gpu_runner.toolchains.base import Dsl
from gpu_runner.toolchains.instruction_sets import forced_flags, processor_for
from gpu_runner.toolchains.intrinsics import precompiled_intrinsics

_CAPABILITY = """def _capability():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    wide = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    return "AVX512" if wide else "AVX2" if {"avx2", "fma", "f16c"} <= flags else "DEFAULT"
""".rstrip()
_PROBE = "#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n"


class Cpp(Dsl):
    name = "cpp"
    device = "cpu"

    def toolchain(self, native: bool) -> dict[str, str]:
        return {"compiler": _compiler_version(Settings.from_environment().compiler)}

    def prepare(self, source: str, lasting: str, builds: str) -> None:
        """Links the precompiled intrinsics into `builds`, where a child's CPATH looks for them."""
        link = os.path.join(builds, SHARED_HEADERS)
        if not os.path.lexists(link) and (folder := precompiled_intrinsics(lasting, self.toolchain(True)["compiler"])):
            with contextlib.suppress(OSError):
                os.symlink(folder.absolute(), link)

    def needs(self, code: str) -> str:
        tools = f"ninja, setuptools, {WITH_A_COMPILER}" if "cpp_extension" in code else WITH_A_COMPILER
        return ", ".join(filter(None, [processor_for(code), tools]))

    def precondition(self, code: str) -> str:
        flags = forced_flags(code)
        return f"_require_cpu({', '.join(map(repr, flags))})" if flags else ""

    def support(self, code: str) -> Support:
        return joined(self._builder(code), copied("processor") if forced_flags(code) else Support())

    def _builder(self, code: str) -> Support:
        """Returns `build_cpp` with the helpers and templates that the code names, in a namespace of their own."""
        if "build_cpp" not in code:
            return Support()
        builder, wrapper, library = (
            copied_from(RUNTIME / "build.py"),
            copied_from(RUNTIME / "support.py"),
            library_for(code),
        )
        texts = {"_FW_SHARED": library.shared, "_FW_TEMPLATES": library.arithmetic, "_SIMD": library.own}
        parts = [f'{name} = r"""\n{text}\n"""' if text else f'{name} = ""' for name, text in texts.items()]
        parts += [builder.definitions.rpartition("\n\n\n")[0], wrapper.definitions.partition("\n\n\n")[2]]
        return Support(tuple({*builder.imports, *wrapper.imports}), "\n\n\n".join(parts))


def without_torch(support: str) -> str:
    """Makes the builder find the instruction set without torch, for another framework's kernel."""
    return support and f"{_CAPABILITY}\n\n\n{support.replace('torch.backends.cpu.get_cpu_capability', '_capability')}"


@cache
def _compiler_version(compiler: str) -> str:
    advice = "Install one (Debian, Ubuntu: apt install g++; Fedora: dnf install gcc-c++) or point CXX at it."
    command = shlex.split(compiler)
    try:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-std=c++17", "-fopenmp", "-shared", "-fPIC", "-x", "c++", "-", "-o", os.path.join(folder, "a.so")]
            probe = subprocess.run([*command, *flags], input=_PROBE, capture_output=True, text=True, timeout=60)
        version = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        raise UndecidedError(f"no C++ compiler: `{compiler}` could not be run. {advice}") from None
    if probe.returncode:
        cause = next(iter(probe.stderr.strip().splitlines()), f"exit status {probe.returncode}")
        raise UndecidedError(f"the C++ compiler `{compiler}` cannot build C++17 with OpenMP ({cause}). {advice}")
    return version.stdout.partition("\n")[0]
