"""The builder for C++ that an LLM wrote. The functions are copied into kernel.py."""

import ctypes
import hashlib
import re
import tempfile

from gpu_runner.compiler.runtime.build import _cached, _compile

_FW_SHARED = _FW_TEMPLATES = _SIMD = ""


def build_cpp(source: str) -> ctypes.CDLL:
    """Compile `source` after the vector helpers. The templates are compiled by themselves, so an edit spares them."""
    linked = hashlib.sha256(_FW_TEMPLATES.encode()).hexdigest()  # The cache's key must cover them too.
    whole = f'{_FW_SHARED}\n{_SIMD}\n// {linked}\n#line 1 "cpp"\n{source}'
    cached, _, is_there = _cached(whole, "kernel.so")
    if is_there:
        return ctypes.CDLL(cached)
    with tempfile.TemporaryDirectory() as folder:
        text, unit = ["-Werror=return-type", "-x", "c++", "-"], _FW_SHARED + _FW_TEMPLATES
        try:
            objects = [_compile(unit, "templates.o", ["-c", *text], folder)] if _FW_TEMPLATES else []
            return ctypes.CDLL(_compile(whole, "kernel.so", ["-shared", *objects, *text], folder))
        except RuntimeError as error:
            raise RuntimeError(_compile_errors(str(error), source)) from None


def _compile_errors(log: str, source: str) -> str:
    """The first errors, each with its line of `source`. One inside a helper gets the line that called the helper."""
    lines, errors = ["", *source.split("\n"), ""], dict[int, str]()
    caller, unplaced = 0, ""  # GCC names the caller before the error, and Clang after it.
    for file, number, said in re.findall(r"(?m)^(?:.* at )?(\S+?):(\d+):\d+[:,] *(.*)", log):
        line, found = min(int(number), len(lines) - 1) if file == "cpp" else 0, re.match("(?:fatal )?error: (.*)", said)
        if found and (line or caller):
            errors.setdefault(line or caller, found[1])
        elif found:
            unplaced = found[1]
        elif line and unplaced and "requested here" in said:
            errors.setdefault(line, unplaced)
        elif line and not said.startswith(("note", "warning")):
            caller = line
    quoted = [f"{said[:220]} in `{lines[line].strip()[:160]}`" for line, said in list(errors.items())[:3]]
    return f"the C++ does not compile: {'; '.join(quoted)}" if quoted else log
