"""Finds the template kernels of runtime/ that hand-written C++ names, and prints them in namespace `fw`."""

import re
from typing import NamedTuple

from gpu_runner.compiler.backends.base import RUNTIME
from gpu_runner.compiler.backends.cpp import helper_blocks
from gpu_runner.compiler.backends.cpp.phases import CppPhases
from gpu_runner.compiler.backends.cpp.templates import attention, convolution, heads, matmul
from gpu_runner.compiler.backends.cpp.templates.convolution import channels_last

INCLUDES = """#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#include <cstdint>
#include <type_traits>
#include <utility>"""
"""simd.h's includes, which must first be read outside any namespace."""


class _Entry(NamedTuple):
    pattern: str
    """What code that needs it says."""
    files: tuple[str, ...]
    exports: str
    """What `fw` gets of it. The rest stays in `fw::templates`, since names such as `MR` would clash with the code's."""


_GEMM, _FLASH, _NHWC, _HEAD = (f"namespace {name} = templates::{name};" for name in ("Gemm", "flash", "nhwc", "Head"))
_LANES = "using templates::across, templates::lane_bits, templates::permute;"
_ENTRIES = (
    _Entry(r"\bfw::matmul\b", (*matmul.PLAIN, "calls/matmul.h"), "using templates::matmul;"),
    _Entry(
        r"\bfw::convolution\b",
        (*convolution.CppConvolution.headers, "calls/convolution.h"),
        "using templates::convolution;",
    ),
    _Entry(r"\bfw::attention\b", (*attention.CppAttention.headers, "calls/attention.h"), "using templates::attention;"),
    _Entry(r"\bfw::(across|lane_bits|permute)\b", ("calls/lanes.h",), _LANES),
    _Entry(r"\bfw::transpose\b", ("tiles.h",), "using templates::transpose;"),
    _Entry(r"\bGemm::(multiply|in_place)\b", matmul.PLAIN, _GEMM),
    _Entry(r"\bGemm::(multiply_packed|from_packed|pack)\b", matmul.PACKED, _GEMM),
    _Entry(r"\bHead::cross_entropy\b", heads.CppHead.headers, f"{_GEMM} {_HEAD}"),
    _Entry(r"\bflash::attend\b", attention.CppAttention.headers, _FLASH),
    _Entry(r"\bflash::differentiate\b", attention.CppAttentionGradients.headers, _FLASH),
    _Entry(r"\bTensor5<", convolution.CppConvolution.headers, "using templates::convolve, templates::Tensor5;"),
    _Entry(r"\bnhwc::convolve\b", channels_last("arithmetic", "prepare", "convolve"), _NHWC),
    _Entry(r"\bnhwc::run_depthwise\b", channels_last("depthwise"), _NHWC),
    _Entry(r"\bnhwc::(transposed|prepare|prepare_transposed)\b", convolution.CppFilterPreparation.headers, _NHWC),
    _Entry(r"\bnhwc::filter_gradient\b", convolution.CppFilterGradient.headers, _NHWC),
    _Entry(r"\binterleave\([^;]*\{", CppPhases.headers, "using templates::interleave;"),
)


class Library(NamedTuple):
    """The C++ that goes with some code. Only `own` changes as the code is edited, until it names another template."""

    shared: str
    """The includes, the templates' headers and the helpers that templates use. It precedes each of the others."""
    arithmetic: str
    """The part of the templates that is compiled by itself."""
    own: str
    """The further helpers that the code uses."""


def library_for(code: str) -> Library:
    uncommented = re.sub(r"//.*", "", code)
    entries = [entry for entry in _ENTRIES if re.search(entry.pattern, uncommented)]
    texts = {name: (RUNTIME / name).read_text().strip() for entry in entries for name in entry.files}
    if not texts:
        return Library(INCLUDES, "", _within("fw", helper_blocks(code)))
    whole = "\n".join(texts.values())
    theirs = helper_blocks(whole)
    headers, units = ([text for name, text in texts.items() if name.endswith(ending)] for ending in (".h", ".cpp"))
    shared = [
        "\n".join([INCLUDES, *dict.fromkeys(re.findall(r"(?m)^#include <.*>", whole))]),
        _within("fw", [*theirs, _within("templates", headers), *dict.fromkeys(entry.exports for entry in entries)]),
    ]
    own = [block for block in helper_blocks(code) if block not in theirs]
    return Library("\n".join(shared), _within("fw::templates", units), _within("fw", own))


def _within(namespace: str, blocks: list[str]) -> str:
    return "\n\n".join([f"namespace {namespace} {{", *blocks, f"}}  // namespace {namespace}"]) if blocks else ""
