"""Edits an extension's text so that it builds against torch's CPU build, and runs on CPU tensors. Lines stay put."""

import re
from collections.abc import Iterator
from pathlib import Path

from gpu_runner.toolchains.cuda.extension.declarations import without_comments

TORCH_CUDA_HEADERS = (
    *(f"ATen/cuda/{name}.h" for name in ("CUDAContext", "CUDAContextLight", "Exceptions")),
    *(f"c10/cuda/CUDA{name}.h" for name in ("Exception", "Functions", "Guard", "Stream")),
)
_LIBRARY_HEADERS = ("cublas.h", "cublas_v2.h", "cublasLt.h", "cudnn.h")
LIBRARY_NAME = re.compile(r"\b(?:(?:cublas|cudnn)[A-Z]|CUBLAS_|CUBLASLT_|CUDNN_)\w+")
_IMPLICIT = re.compile(r"#include <torch/extension.h>\n|#include <torch/types.h>\n.*<cuda.h>\n.*<cuda_runtime.h>\n")
_ON_CPU = {
    r"\b(DeviceType|DispatchKey)::CUDA\b": r"\1::CPU",
    r"(TORCH_LIBRARY_IMPL\s*\(\s*\w+\s*,\s*)CUDA\b": r"\1CPU",
    r"(\.|->)cuda\(\)": r"\1cpu()",
    r'"cuda(:\d+)?"': '"cpu"',
    r"\btorch::cuda::(is_available|device_count|synchronize)\b": r"::fusewright::\1",
    r"(\.|->)get_device\(\)": r"\1get_device() * 0",
}
_DTYPE = r"(?:torch|at)::k(?!CUDA|CPU)\w+|\w+\.(?:dtype|scalar_type)\(\)"
_MADE_WITH_NO_DEVICE = re.compile(
    r"(?:auto|(?:torch|at)::Tensor)\s+(\w+)\s*=\s*(?:torch|at)::(?:empty|zeros|ones)\(\s*(?:\{[^{};]*\}|\w+\.sizes\(\))"
    rf"\s*(?:,\s*(?:{_DTYPE}|(?:torch|at)::(?:TensorOptions\(\)\.)?dtype\((?:{_DTYPE})\))\s*)?\)\s*;"
)


def split_off_implicit(source: str) -> tuple[str, str]:
    """Returns the includes that `load_inline` put first, and the text that its caller wrote."""
    found = _IMPLICIT.match(source)
    return (found[0], source[found.end() :]) if found else ("", source)


def ported(source: str) -> str:
    """Turns requests for the GPU into requests for the CPU, and marks the tensors that are surely on the CPU."""
    if not re.search(r"(\.|->)(to|cuda|type_as|pin_memory)\(", source):
        source = _MADE_WITH_NO_DEVICE.sub(r"\g<0> ::fusewright::OnHost fusewright_\1(\1);", source)
    for pattern, replacement in _ON_CPU.items():
        source = re.sub(pattern, replacement, source)
    return source


def write_replacements(folder: Path) -> None:
    """Writes the headers that come before torch's own and NVIDIA's on the include path."""
    texts = dict.fromkeys(TORCH_CUDA_HEADERS, "#include <torch_cuda.h>\n") | dict.fromkeys(_LIBRARY_HEADERS, "")
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def library_declarations(source: str) -> Iterator[str]:
    """Declares what the source uses of cuBLAS and cuDNN, by the look of each name. They are never run, and need not be
    installed: this only lets the kernels beside them be compiled, and their launches be checked."""
    code = without_comments(source)
    for k, name in enumerate(dict.fromkeys(LIBRARY_NAME.findall(code))):
        if re.search(rf"#\s*define\s+{name}\b", code):
            continue
        if name.endswith("_t"):
            yield f"typedef {'void*' if re.search('Handle|Desc|Layout|Preference', name) else 'int'} {name};\n"
        elif name.isupper():
            yield f"constexpr int {name} = {0 if name.endswith('SUCCESS') else k + 1};\n"
        elif re.search(rf"\b{name}\s*\(", code):
            yield f'extern "C" {"const char*" if name.endswith(("String", "Name")) else "int"} {name}(...);\n'
