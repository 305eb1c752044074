"""The builder for C++ that an LLM wrote. The function is copied into kernel.py."""

import ctypes
import re

from gpu_runner.compiler.runtime.build import _build

_SIMD = ""


def build_cpp(source: str) -> ctypes.CDLL:
    """Compile `source` after the vector helpers. An error quotes the line that caused it."""
    try:
        return _build(f'{_SIMD}\n#line 1 "cpp"\n{source}')
    except RuntimeError as error:
        lines = ["", *source.split("\n"), ""]
        found = re.findall(r"^cpp:(\d+):\d+: +(?:fatal )?error: (.*)", str(error), re.MULTILINE)
        quoted = [f"{message} in `{lines[min(int(line), len(lines) - 1)].strip()}`" for line, message in found[:3]]
        raise RuntimeError("the C++ does not compile: " + "; ".join(quoted) if found else str(error)) from None
