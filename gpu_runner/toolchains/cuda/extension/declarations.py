"""Finds the declarations in CUDA C++ by its brackets, without preprocessing it. Offsets are those of the source."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NOT_CODE = re.compile(
    r"""//(?:\\\n|.)*|/\*[\s\S]*?\*/|\bR"(\w*)\([\s\S]*?\)\1"|"(?:\\[\s\S]|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])+'"""
)
DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*", re.MULTILINE)
_SCOPE = re.compile(r"\s*((inline\s+)?namespace\b[\w\s:]*|extern\s*)")
_TYPE = re.compile(r"\s*(typedef|struct|class|union|enum)\b")
_PARAMETERS_END = re.compile(r"\)(\s|const\b|noexcept\b|override\b|&)*(->[^{}]*)?$")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class UnclearError(Exception):
    """The text cannot be split without a compiler's help."""


class Declaration(NamedTuple):
    start: int
    body: int
    """Where its braces open, or its end if it has none."""
    end: int
    is_function: bool
    """Whether it defines a function."""


def blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def without_comments(source: str) -> str:
    """Blanks comments and literals. A line that a backslash continues stays continued."""
    return _NOT_CODE.sub(lambda found: re.sub(r"(?!\\\n)[^\n]", " ", found[0]), source)


def closing(code: str, at: int) -> int:
    """Returns the offset of the bracket that closes the one at `at`."""
    depth = 0
    for found in re.compile(f"[{re.escape(code[at] + _CLOSERS[code[at]])}]").finditer(code, at):
        depth += 1 if found[0] == code[at] else -1
        if not depth:
            return found.start()
    raise UnclearError


def outermost(code: str, brackets: str = "([{<") -> str:
    """Blanks whatever is inside brackets."""
    at = 0
    while found := re.compile(f"[{re.escape(brackets)}]").search(code, at):
        try:
            at = closing(code, found.start())
        except UnclearError:  # A less-than sign.
            at = found.end()
        else:
            code = code[: found.end()] + blank(code[found.end() : at]) + code[at:]
    return code


def declarations(code: str, start: int, end: int) -> Iterator[Declaration]:
    """Yields those in a file or a class, and in its namespaces. `code` has no comments, literals or directives."""
    at, body = start, None
    while found := re.compile(r"[;{}(]").search(code, at, end):
        at, head = found.end(), code[start : found.start()]
        if found[0] == "(":
            at = closing(code, found.start()) + 1
        elif found[0] == ";":
            yield Declaration(start, at if body is None else body, at, False)
            start, body = at, None
        elif found[0] == "}" or _SCOPE.fullmatch(head):
            start, body = at, None
        else:
            at = closing(code, found.start()) + 1
            if _is_function(head):
                yield Declaration(start, found.start(), at, True)
                start, body = at, None
            elif body is None:
                body = found.start()


def is_type(head: str) -> bool:
    return bool(_TYPE.match(_without_template(head)))


def _without_template(head: str) -> str:
    return re.sub(r"^\s*template\s*<\s*>", "", outermost(re.sub(r"\boperator\s*[^\w\s(]+", "operator", head)))


def _is_function(head: str) -> bool:
    plain = _without_template(head)
    return bool(_PARAMETERS_END.search(plain)) and "=" not in plain and not _TYPE.match(plain)
