"""Finds the instruction sets that hand-written C++ depends on."""

import re

_TARGETS = re.compile(r"""\b_*target_*\s*\(\s*\\?"([^"\\]*)|["' ]-m((?:arch=|cpu=)?[a-z][\w.+-]*)""")
_ASSEMBLY = re.compile(r"\b_*asm_*\b[^;]*?\"\s*[a-z.]")
_VECTOR = ("avx", "amx", "fma", "f16c", "bmi", "sve", "asimd", "i8mm", "bf16")
_HASWELL = ("avx2", "fma", "f16c", "bmi2")
_ALIASES: dict[str, tuple[str, ...]] = {"bmi": ("bmi1",), "dotprod": ("asimddp",), "arch=native": (), "cpu=native": ()}
_ALIASES |= dict.fromkeys(("arch=haswell", "arch=coreavx2", "arch=x8664v3"), _HASWELL)
_INTRINSICS = {
    "AVX-512": r"\b(_mm512_|__m512)",
    "AVX2": r"\b(_mm256_|__m256)",
    "x86's SSE": r"\b(_mm_|__m128)",
    "Arm's NEON": r"\b(vld1q?_|float32x4_t)",
}


def forced_flags(code: str) -> list[str]:
    """Returns the features that the code turns on by itself, with which it would build anywhere and then crash.

    One that this processor lacks is left out, since the gates run here and so the code cannot depend on it.
    """
    words = (word for found in _TARGETS.findall(code) for word in re.split("[,+]", "".join(found)))
    names = {re.sub(r"[\s._-]", "", word) for word in words}
    named = {flag for name in names for flag in _ALIASES.get(name, (name,))}
    is_unknown = bool(_ASSEMBLY.search(code)) or any(name.startswith(("arch=", "cpu=")) for name in named)
    if not (named or is_unknown):
        return []
    from gpu_runner.compiler.runtime.kernel_file.processor import _cpu_flags  # Late, since it imports torch.

    return sorted(flag for flag in _cpu_flags() if flag in named or (is_unknown and flag.startswith(_VECTOR)))


def processor_for(code: str) -> str:
    """Words the processor that the code needs, or returns "" if it builds for any."""
    if flags := forced_flags(code):
        return f"a processor with {', '.join(flags)}"
    if used := next((name for name, pattern in _INTRINSICS.items() if re.search(pattern, code)), None):
        is_optional = re.search(r"#\s*if.*__(AVX|SSE|ARM_NEON|x86_64|aarch64)", code)
        return f"a processor with {used}{' (unless its #if has another path)' if is_optional else ''}"
    return ""
