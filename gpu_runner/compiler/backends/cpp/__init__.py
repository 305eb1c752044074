"""The C++ backend. Each nest is one function, which kernel.py compiles on import and calls through ctypes."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import RUNTIME, Backend, Rendered, copied_from
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.templates import CppTemplate
from gpu_runner.compiler.ir.attention import Attention
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Convolution, Matmul

_DEFINES = re.compile(
    r"^(?! )(?:template <.*?> )?(?:struct (\w+) \{|enum class (\w+)|.*?INLINE \w+ (\w+)\()", re.MULTILINE
)


def render(runs: Sequence[Sequence[Nest]], schedule: Schedule) -> Rendered:
    nests = [nest for run in runs for nest in run]
    functions, signatures, launches = [], [], []
    for k, nest in enumerate(nests):
        emitter = CppTemplate if nest.template else CppNest
        functions.append(emitter(nest, schedule).function(f"nest{k}"))
        buffers = [f"{b.name}.data_ptr()" for b in (*nest.reads, *nest.writes)]
        sizes = [*(s.name for s in nest.symbols), "torch.get_num_threads()"]
        types = f"[ctypes.c_void_p] * {len(buffers)} + [ctypes.c_int64] * {len(sizes)}"
        signatures.append(f"_lib.nest{k}.argtypes = {types}")
        launches.append(f"_lib.nest{k}({', '.join(buffers + sizes)})")
    kinds = {type(nest.template) for nest in nests if nest.template}
    headers = ["matmul.h"] if kinds else []
    if Attention in kinds:
        headers += ["attention.h"]
    if Convolution in kinds:
        headers += ["convolution.h", "convolve.h"]
    code, builder = "\n\n".join(functions), copied_from(RUNTIME / "build.py")
    library = "".join("\n\n" + (RUNTIME / name).read_text().strip() for name in headers)
    parts = [
        f'_KERNELS = r"""\n{code}\n"""',
        f'_SIMD = r"""\n{helpers_for(code + library)}{library}\n"""\n',
        builder.definitions + "\n",
        "\n".join(["_lib = _build(_SIMD + _KERNELS)", *signatures]),
    ]
    return Rendered(builder.imports, "\n\n".join(parts), launches, reports_failure=True, kernels=code)


def helpers_for(code: str) -> str:
    """Returns the blocks of the headers that `code` needs. A block uses only those before it."""
    _, base, *blocks = (RUNTIME / "simd.h").read_text().strip().split("\n\n")
    for name in ("float8.h", "maths.h", "reductions.h"):
        blocks += (RUNTIME / name).read_text().strip().split("\n\n")[1:]
    needed: list[str] = []
    for block in reversed(blocks):
        defined = {name for groups in _DEFINES.findall(block) for name in groups if name}
        used = set(re.findall(r"\w+", re.sub(r"//.*", "", "\n".join([code, *needed]))))
        if defined & used:
            needed.insert(0, block)
    return "\n\n".join([base, *needed])


CPP = Backend(render, templates=(Matmul, Attention, Convolution), rivals_the_library=True)
