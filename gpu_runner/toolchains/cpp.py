"""C++ with portable vectors and OpenMP, compiled on first import and called through ctypes."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.templates import CppContraction
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Attention, Convolution, Product
from gpu_runner.settings import Settings
from gpu_runner.toolchains.base import Rendered, Support, copied_from

_HERE = Path(__file__).parents[1] / "compiler" / "runtime"
_DEFINES = re.compile(r"^(?:template <.*?> )?(?:struct (\w+) \{|enum class (\w+)|.*?INLINE \w+ (\w+)\()", re.MULTILINE)
_HEADERS = """#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#include <cstdint>
#include <type_traits>
#include <utility>"""
"""Those of simd.h, which must be read outside any namespace first. Only the first header can be a precompiled one."""
_CAPABILITY = """def _capability():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    wide = {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags
    return "AVX512" if wide else "AVX2" if {"avx2", "fma", "f16c"} <= flags else "DEFAULT"
""".rstrip()
_PROBE = "#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n"


class Cpp:
    name = "cpp"
    device = "cpu"
    targets: tuple[str, ...] = ()
    emulator: str | None = None
    contractions: tuple[type, ...] = (Product, Attention, Convolution)
    rivals_the_library = True

    def recognises(self, source: str) -> bool:
        """It has no mark: any kernel that runs on the CPU passes for it."""
        return False

    def toolchain(self, native: bool) -> dict[str, str]:
        return {"compiler": _compiler_version(Settings.from_environment().compiler)}

    def render(self, nests: Sequence[Nest], schedule: Schedule) -> Rendered:
        functions = [
            (CppContraction if nest.contraction else CppNest)(nest, schedule).function(f"nest{k}")
            for k, nest in enumerate(nests)
        ]
        code = "\n\n".join(functions)
        builder = copied_from(_HERE / "build.py")
        signatures, launches = [], []
        for k, nest in enumerate(nests):
            buffers = [f"{b.name}.data_ptr()" for b in (*nest.reads, *nest.writes)]
            sizes = [*(s.name for s in nest.symbols), "torch.get_num_threads()"]
            signatures.append(
                f"_lib.nest{k}.argtypes = [ctypes.c_void_p] * {len(buffers)} + [ctypes.c_int64] * {len(sizes)}"
            )
            launches.append(f"_lib.nest{k}({', '.join(buffers + sizes)})")
        kinds = {type(nest.contraction) for nest in nests if nest.contraction}
        needed = {"matmul.h": kinds, "attention.h": Attention in kinds, "convolution.h": Convolution in kinds}
        needed["convolve.h"] = Convolution in kinds
        headers = [name for name, is_needed in needed.items() if is_needed]
        library = "".join("\n\n" + (_HERE / name).read_text().strip() for name in headers)
        parts = [
            f'_KERNELS = r"""\n{code}\n"""',
            f'_SIMD = r"""\n{helpers_for(code + library)}{library}\n"""\n',
            builder.definitions + "\n",
            "\n".join(["_lib = _build(_SIMD + _KERNELS)", *signatures]),
        ]
        return Rendered(builder.imports, "\n\n".join(parts), launches, reports_failure=True, kernels=code)

    def support(self, code: str) -> Support:
        """The helpers get a namespace, since the code may use their names for its own."""
        if "build_cpp" not in code:
            return Support()
        builder = copied_from(_HERE / "build.py")
        helpers = f"{_HEADERS}\nnamespace fw {{\n{helpers_for(code)}\n}}"
        wrapper = (_HERE / "support.py").read_text().rpartition("\n\n\n")[2].strip()
        parts = [f'_SIMD = r"""\n{helpers}\n"""', builder.definitions, wrapper]
        return Support((*builder.imports, "import re"), "\n\n\n".join(parts))


def without_torch(support: str) -> str:
    """For another framework's kernel, which must not need torch to name the instruction set."""
    return support and f"{_CAPABILITY}\n\n\n{support.replace('torch.backends.cpu.get_cpu_capability', '_capability')}"


def helpers_for(code: str) -> str:
    """The blocks of simd.h and maths.h that `code` needs. A block uses only those before it."""
    _, base, *blocks = (_HERE / "simd.h").read_text().strip().split("\n\n")
    blocks += (_HERE / "maths.h").read_text().strip().split("\n\n")[1:]
    needed: list[str] = []
    for block in reversed(blocks):
        defined = {name for groups in _DEFINES.findall(block) for name in groups if name}
        used = set(re.findall(r"\w+", re.sub(r"//.*", "", "\n".join([code, *needed]))))
        if defined & used:
            needed.insert(0, block)
    return "\n\n".join([base, *needed])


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
