"""Reads kernel source, without running it: CUDA, HIP, C++, Triton, or a Python file that holds any of them."""

import ast
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator

from agent_runtime.analysis.digest import Code, Digest, Language, Mark, Origin
from agent_runtime.analysis.knowledge import sheet
from agent_runtime.analysis.readers.opening import Source

MOST_CHARACTERS, LONGEST_LINE, MOST_OF_A_KIND = 2_000_000, 400, 12
BANKS, LARGE_ARRAY, SHORT_LOOP, LONGEST_BODY = 32, 64, 32, 40
_LABELS = {"cuda": "CUDA", "hip": "HIP", "cpp": "C++", "triton": "Triton", "python": "Python"}
_PYTHON = re.compile(r"(?m)^(?:import \w[\w., ]*|from [\w.]+ import .*|(?:def|class) \w+.*:)[ \t]*$")
_FOR = re.compile(r"\bfor\s*\([^;]*;[^;<]*<=?\s*([^;]+);")
_RANGE = re.compile(r"\s*for \w+ in range\((.*)\):")
Found = Iterator[tuple[str, int]]


def language_of(text: str) -> Language | None:
    return next((name for name, sign in sheet("source")["languages"].items() if re.search(sign, text)), None)


def read(source: Source, text: str) -> Digest | None:
    """Returns None if the text is not in a language that we know."""
    if not (language := language_of(text)) or "\0" in text:
        return None
    if len(text) > MOST_CHARACTERS:
        raise source.fault(f"source files may have up to {MOST_CHARACTERS:,} characters")
    is_python = bool(_PYTHON.search(text))
    lines = [line[:LONGEST_LINE] for line in _without_comments(text, is_python).split("\n")]
    notes = _check_whole(source, text, lines, is_python)
    constants, shown = _constants(lines), text.split("\n")
    found = [
        (what, k)
        for what, pattern in sheet("source")["marks"].items()
        for k, line in enumerate(lines)
        if re.search(pattern, line)
    ]
    found += _python_loops(lines) if language == "triton" else _loops(lines, constants)
    found += _arrays(lines, constants) if language in ("cuda", "hip") else ()
    by_kind = defaultdict(list)
    for what, k in found:
        by_kind[what].append(Mark(what=what, line=k + 1, text=" ".join(shown[k].split())[:100]))
    marks = sorted((mark for some in by_kind.values() for mark in some[:MOST_OF_A_KIND]), key=lambda mark: mark.line)
    return Digest(
        origins=(Origin(name=source.name, format=f"{_LABELS[language]} source"),),
        code=(Code(name=source.name, language=language, marks=tuple(marks)),),
        notes=notes,
    )


def _without_comments(text: str, is_python: bool) -> str:
    """Removes the comments, and keeps every line at its number."""
    own = r"|#(?!\s*(?:pragma|define|include))[^\n]*|(?<=[;{}] )//[^\n]*|^[ \t]*//[^\n]*" if is_python else r"|//[^\n]*"
    return re.sub(r"(?ms)/\*(?=[\s*]|[^/\n]{0,80}\*/).*?(?:\*/|\Z)" + own, lambda m: "\n" * m[0].count("\n"), text)


def _check_whole(source: Source, text: str, lines: list[str], is_python: bool) -> tuple[str, ...]:
    """Checks that the file is not cut off. `#if` branches can leave braces unmatched, so that is only a note."""
    if not is_python:
        is_open = sum(line.count("{") - line.count("}") for line in lines) > 0
        return (f"{source.name} may be cut off: a brace is never closed.",) if is_open else ()
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError as error:
        raise source.fault(f"the file is cut off, or is not valid Python: {error.msg}", error.lineno) from None
    except (RecursionError, MemoryError):
        raise source.fault("the code is nested too deeply") from None
    return ()


def _constants(lines: list[str]) -> dict[str, int]:
    defining = re.compile(
        r"(?:#\s*define\s+(\w+)\s+\(?|const(?:expr)?\s[\w\s]{0,30}?(\w+)\s*=\s*)(\d{1,9})\)?\s*(?:;|$)"
    )
    return {found[1] or found[2]: int(found[3]) for line in lines if (found := defining.search(line))}


def _value(expression: str, constants: dict[str, int]) -> int | None:
    """Evaluates a sum of products of constants."""

    def factor(text: str) -> int:
        return int(text) if text.isdecimal() else constants[text]

    try:
        return sum(math.prod(factor(part.strip()) for part in term.split("*")) for term in expression.split("+"))
    except KeyError:
        return None


def _arrays(lines: list[str], constants: dict[str, int]) -> Found:
    """Finds large local arrays, and column walks over shared arrays whose rows all start in the same bank."""
    narrow: set[str] = set()
    for k, line in enumerate(lines):
        if "__shared__" in line:
            for name, width in re.findall(r"(\w+)\s*\[[^\]]+\]\s*\[([^\]]+)\]", line):
                is_narrow = (size := _value(width, constants)) is not None and size % BANKS == 0
                narrow = narrow | {name} if is_narrow else narrow - {name}
        elif any(name in narrow for name in re.findall(r"(\w+)\s*\[[^\]]*\b(?:threadIdx\.x|tx)\b[^\]]*\]\s*\[", line)):
            yield "strided_shared", k
        elif found := re.match(r"\s+(?:float|double|half|int)\s+\w+((?:\[[^\]]+\])+)", line):
            sizes = [_value(size, constants) or 1 for size in re.findall(r"\[([^\]]+)\]", found[1])]
            if math.prod(sizes) > LARGE_ARRAY:
                yield "large_array", k


def _loops(lines: list[str], constants: dict[str, int]) -> Found:
    """Finds the innermost loops that have no pragma, no barrier and no early exit."""
    for k, line in enumerate(lines):
        if not (found := _FOR.search(line)):
            continue
        before = next((earlier for earlier in reversed(lines[max(k - 3, 0) : k]) if earlier.strip()), "")
        body = _body("\n".join(lines[k : k + LONGEST_BODY])[found.end() :])
        if (
            body
            and "pragma" not in before.lower()
            and not re.search(r"\b(for|while|break|return|printf)\b|sync|<<<", body)
        ):
            count = _value(found[1], constants)
            yield "constant_loop" if count is not None and count <= SHORT_LOOP else "loop", k


def _body(rest: str) -> str:
    """Returns the text from within a loop's header to the loop's end, or nothing if the end is not in `rest`."""
    depth = 0
    for found in re.finditer(r"[{};]", rest):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth <= 0:
            return rest[: found.end()]
    return ""


def _python_loops(lines: list[str]) -> Found:
    """Finds the innermost loops of the functions that Triton compiles."""
    is_compiled = is_decorated = False
    fixed = set(re.findall(r"(\w+)\s*:\s*tl\.constexpr", "\n".join(lines)))
    for k, line in enumerate(lines):
        is_decorated = is_decorated or line.startswith("@triton.jit")
        if re.match(r"(def|class) ", line):
            is_compiled, is_decorated = is_decorated, False
        if is_compiled and (found := _RANGE.match(line)):
            indent = len(line) - len(line.lstrip())
            after = (later for later in lines[k + 1 : k + LONGEST_BODY] if later.strip())
            ending = next((later for later in after if later[: indent + 1].strip() or " for " in later[:40]), "")
            if not (ending[: indent + 1].isspace() and ending.lstrip().startswith("for ")):
                yield "constant_loop" if set(re.findall(r"[A-Za-z_]\w*", found[1])) <= fixed else "loop", k
