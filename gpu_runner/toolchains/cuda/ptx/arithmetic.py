"""C++ for the PTX instructions that only compute. Operands and results are bit patterns in 64-bit words.

Integers are computed in 64 bits and floats in double, then narrowed. An `approx` instruction comes out exact.
"""

import re
from collections.abc import Sequence

from gpu_runner.toolchains.cuda.ptx.parse import UnsupportedError, bits

TYPE = re.compile(r"[bsu](8|16|32|64)|f32|f64|b?f16(x2)?|pred")
_ON_INTEGERS = {
    "add": "{a} + {b}", "sub": "{a} - {b}", "neg": "-{a}", "abs": "{a} < 0 ? -{a} : {a}",
    "mul.lo": "{a} * {b}", "mul.wide": "{a} * {b}", "mul.hi": "i128({a}) * {b} >> {n}",
    "mad.lo": "{a} * {b} + {C}", "mad.wide": "{a} * {b} + {C}", "mad.hi": "(i128({a}) * {b} >> {n}) + {C}",
    "div": "{b} ? i128({a}) / {b} : -1", "rem": "{b} ? i128({a}) % {b} : -1",
    "min": "{a} < {b} ? {a} : {b}", "max": "{a} > {b} ? {a} : {b}",
    "and": "{a} & {b}", "or": "{a} | {b}", "xor": "{a} ^ {b}", "not": "~{a}", "cnot": "!{a}",
    "shl": "u32({B}) < 64 ? {a} << u32({B}) : 0", "shr": "i128({a}) >> (u32({B}) < 64 ? u32({B}) : 64)",
    "popc": "__builtin_popcountll({a})", "clz": "{n} - width({a})", "brev": "reversed({a}, {n})",
    "bfind": "width({a} < 0 ? ~{a} : {a}) - 1", "bfind.shiftamt": "{a} ? {n} - width({a}) : -1",
    "bfe": "extract({a}, u8({B}), u8({C}))", "bfi": "insert({a}, {b}, u8({C}), u8({D}))",
    "prmt": "permute({a}, {b}, {c})", "lop3": "by_table({a}, {b}, {c}, {d})",
    "shf.l.wrap": "({b} << 32 | {a}) << ({c} & 31) >> 32", "shf.r.wrap": "({b} << 32 | {a}) >> ({c} & 31)",
    "shf.l.clamp": "({b} << 32 | {a}) << ({c} < 32 ? {c} : 32) >> 32",
    "shf.r.clamp": "({b} << 32 | {a}) >> ({c} < 32 ? {c} : 32)",
}  # fmt: skip
_ON_FLOATS = {
    "add": "{a} + {b}", "sub": "{a} - {b}", "mul": "{a} * {b}", "div": "{a} / {b}", "neg": "-{a}", "abs": "fabs({a})",
    "fma": "fma({a}, {b}, {c})", "mad": "fma({a}, {b}, {c})", "rcp": "1 / {a}", "copysign": "copysign({b}, {a})",
    "min": "fmin({a}, {b})", "min.NaN": "{a} != {a} || {b} != {b} ? NAN : fmin({a}, {b})",
    "max": "fmax({a}, {b})", "max.NaN": "{a} != {a} || {b} != {b} ? NAN : fmax({a}, {b})",
    "sqrt": "sqrt({a})", "rsqrt": "1 / sqrt({a})", "ex2": "exp2({a})", "lg2": "log2({a})",
    "sin": "sin({a})", "cos": "cos({a})", "tanh": "tanh({a})",
}  # fmt: skip
_RELATIONS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_COMPARISONS = {
    **{name: f"{{a}} {sign} {{b}}" for name, sign in _RELATIONS.items()},
    **{f"{name}u": f"{{a}} != {{a}} || {{b}} != {{b}} || {{a}} {sign} {{b}}" for name, sign in _RELATIONS.items()},
    "ne": "{a} < {b} || {a} > {b}", "neu": "{a} != {b}",
    "num": "{a} == {a} && {b} == {b}", "nan": "{a} != {a} || {b} != {b}",
}  # fmt: skip
_CLASSES = {
    "finite": "isfinite({a})",
    "infinite": "isinf({a}) != 0",
    "number": "{a} == {a}",
    "notanumber": "{a} != {a}",
}
_ROUNDINGS = {"rn": "nearbyint", "rz": "trunc", "rm": "floor", "rp": "ceil"}
_MODIFIERS = {"ftz", "sat", "relu", "approx", "full", "noftz", *_ROUNDINGS, *(f"{name}i" for name in _ROUNDINGS)}
LOGIC = {"and": "&", "or": "|", "xor": "^"}


def is_float(kind: str) -> bool:
    return "f" in kind


def value(kind: str, word: str, flags: Sequence[str] = ()) -> str:
    if kind == "pred":
        return f"({word} & 1)"
    if is_float(kind):
        return f"flushed(f32({word}))" if kind == "f32" and "ftz" in flags else f"{kind}({word})"
    return f"i64(i{bits(kind)}({word}))" if kind[0] == "s" else f"u64(u{bits(kind)}({word}))"


def word(kind: str, number: str, flags: Sequence[str] = ()) -> str:
    if not is_float(kind):
        return f"u64({value(kind, f'({number})')})"
    number = f"fmin(fmax({number}, 0), 1)" if "sat" in flags else f"fmax({number}, 0)" if "relu" in flags else number
    number = f"flushed({number})" if kind == "f32" and "ftz" in flags else number
    if not (mode := next((_ROUNDINGS[flag] for flag in flags if flag in _ROUNDINGS and flag != "rn"), "")):
        return f"as_{kind}({number})"
    if kind == "f64":
        raise UnsupportedError("directed rounding in float64")
    mantissa, least = {"f32": (23, -126), "bf16": (7, -126), "f16": (10, -14)}[kind]
    return f"as_{kind}(rounded({number}, {mantissa}, {least}, {mode}))"


def computed(name: str, flags: Sequence[str], kinds: Sequence[str], words: Sequence[str]) -> str:
    """Prints an instruction's result as a word. One on a pair of halves is computed as two."""
    kind = kinds[0]
    if kind.endswith("x2"):
        halves = [k.removesuffix("x2") for k in kinds]
        parts = [[words[1]], [words[0]]] if name == "cvt" else [words, [f"({w} >> 16)" for w in words]]
        low, high = (computed(name, flags, halves, part) for part in parts)
        return f"(u16({low}) | u64(u16({high})) << 16)"
    match name:
        case "selp":
            return f"({words[2]} & 1 ? {words[0]} : {words[1]})"
        case "setp":
            return compared(flags, kind, words)
        case "set" if not kinds[1].endswith("x2"):
            return f"({compared(flags, kinds[1], words)} ? {word(kind, '1.0' if is_float(kind) else '-1')} : 0)"
        case "testp" if flags[0] in _CLASSES:
            return f"u64({_CLASSES[flags[0]].format(a=value(kind, words[0]))})"
        case "cvt" if len(kinds) == 2 and set(flags) <= _MODIFIERS:
            return _converted(flags, kind, kinds[1], value(kinds[1], words[0], flags))
    table = _ON_FLOATS if is_float(kind) else _ON_INTEGERS
    key = ".".join([name, *(flag for flag in flags if not (is_float(kind) and flag in _MODIFIERS))])
    if key not in table or len(kinds) > 1:
        raise UnsupportedError
    names = dict(zip("abcd", (value(kind, w, flags) for w in words), strict=False))
    if name in ("min", "max") and len(words) > 2:
        return computed(name, flags, kinds, [computed(name, flags, kinds, words[:2]), *words[2:]])
    number = table[key].format(**names, **dict(zip("ABCD", words, strict=False)), n=bits(kind))
    return word(f"{kind[0]}{2 * bits(kind)}" if "wide" in flags else kind, number, flags)


def compared(flags: Sequence[str], kind: str, words: Sequence[str], negated: bool = False) -> str:
    if flags[0] not in _COMPARISONS or kind.endswith("x2"):
        raise UnsupportedError
    a, b = (value(kind, w, flags) for w in words[:2])
    negation = "!" if negated else ""
    result = f"u64({negation}({_COMPARISONS[flags[0]].format(a=a, b=b)}))"
    logic = next((LOGIC[flag] for flag in flags if flag in LOGIC), None)
    return f"({result} {logic} ({words[2]} & 1))" if logic else result


def _converted(flags: Sequence[str], to: str, source: str, number: str) -> str:
    if whole := next((_ROUNDINGS[flag[:2]] for flag in flags if flag[2:] == "i"), None):
        number = f"{whole}({number})"
    if is_float(to):
        return word(to, f"double({number})", flags)
    if is_float(source) or "sat" in flags:
        number = f"saturated({number}, {bits(to)}, {int(to[0] == 's')})"
    return word(to, number)
