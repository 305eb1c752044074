"""The builder for C++ that an LLM wrote. The functions are copied into kernel.py."""

import ctypes
import hashlib
import re
import tempfile

from gpu_runner.compiler.runtime.build import _cached, _compile

_SHARED = _TEMPLATES = _SIMD = ""


def build_cpp(source: str) -> ctypes.CDLL:
    """Compile `source` after the vector helpers. An error quotes the line that caused it."""
    whole = f'{_SHARED}\n{_SIMD}\n// {hashlib.sha256(_TEMPLATES.encode()).hexdigest()}\n#line 1 "cpp"\n{source}'
    cached, _, is_there = _cached(whole, "kernel.so")
    if is_there:
        return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder:
        text = ["-x", "c++", "-"]
        try:
            objects = [_compile(_SHARED + _TEMPLATES, "templates.o", ["-c", *text], folder)] if _TEMPLATES else []
            return ctypes.CDLL(_compile(whole, "kernel.so", ["-shared", *objects, *text], folder))
        except RuntimeError as error:
            lines = ["", *source.split("\n"), ""]
            found = re.findall(r"^cpp:(\d+):\d+: +(?:fatal )?error: (.*)", str(error), re.MULTILINE)
            quoted = [f"{message} in `{lines[min(int(line), len(lines) - 1)].strip()}`" for line, message in found[:3]]
            raise RuntimeError("the C++ does not compile: " + "; ".join(quoted) if found else str(error)) from None
