"""Code as rows of (style, text) pieces, so that a page can colour it without ever reading it as markup."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from pygments.lexers import get_lexer_by_name
from pygments.token import Token

MOST_COLOURED_CHARACTERS = 100_000
Line = list[tuple[str, str]]
Row = tuple[str, int | None, Line]
"""A mark (``, `+`, `-`, or `...` for a gap), the line's number, and the line."""
_STYLES = {
    Token.Comment.Preproc: "keyword",
    Token.Comment: "comment",
    Token.Literal.String.Doc: "comment",
    Token.Literal.String: "string",
    Token.Literal.Number: "number",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
}
_RAW_STRING = re.compile(r'(?s)(\br""")(.*?)(""")')


def rows(code: str) -> list[Row]:
    return [("", number, line) for number, line in enumerate(_lines(code), 1)]


@functools.lru_cache(256)
def changes(before: str, after: str) -> list[Row]:
    old, new, found = _lines(before), _lines(after), list[Row]()
    for group in difflib.SequenceMatcher(None, before.split("\n"), after.split("\n")).get_grouped_opcodes(3):
        if found or group[0][3]:
            found.append(("...", None, []))
        for kind, i, i_end, j, j_end in group:
            found += [("-", None, line) for line in old[i:i_end] if kind != "equal"]
            found += [("" if kind == "equal" else "+", k, line) for k, line in enumerate(new[j:j_end], j + 1)]
    return found


@functools.lru_cache(256)
def _lines(code: str) -> list[Line]:
    lines: list[Line] = [[]]
    for style, text in _pieces(code):
        for k, part in enumerate(text.split("\n")):
            if k:
                lines.append([])
            if lines[-1] and lines[-1][-1][0] == style:
                part = lines[-1].pop()[1] + part
            if part:
                lines[-1].append((style, part))
    return lines if lines[-1] else lines[:-1]


def _pieces(code: str) -> Iterator[tuple[str, str]]:
    """Yields (style, text) pieces. A raw string in a kernel is coloured as C++."""
    if len(code) > MOST_COLOURED_CHARACTERS:
        yield "", code
        return
    languages = ("cpp" if code.startswith("//") else "python", None, "cpp", None)
    for k, part in enumerate(_RAW_STRING.split(code)):
        if language := languages[k % 4]:
            yield from (
                (_style(kind), text) for _, kind, text in get_lexer_by_name(language).get_tokens_unprocessed(part)
            )
        else:
            yield "string", part


@functools.cache
def _style(kind: Any) -> str:
    return next((style for family, style in _STYLES.items() if kind in family), "")
