"""Reads numbers as a tool prints them under any locale. One file has one convention, which its own values show."""

import math
import re
from collections.abc import Iterable

_SPACES = re.compile("[ '\u00a0\u202f\u2019](?=\\d{3})")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?")
_PLAIN = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")
_OTHER = {".": ",", ",": "."}


def decimal_mark(text: str) -> str | None:
    """Returns the decimal mark of a value that can be read only one way, which `1,234` cannot."""
    text = _SPACES.sub("", text.strip())
    grouped, plain = _GROUPED.fullmatch(text), _PLAIN.fullmatch(text)
    if grouped and not plain:
        return _OTHER[grouped[1]]
    return plain[1] if plain and not grouped else None


class Numbers:
    def __init__(self, values: Iterable[str] = ()) -> None:
        marks = [mark for mark in map(decimal_mark, values) if mark]
        self.mark = max(".,", key=marks.count) if marks else None
        self.guess = ""
        """How the first value that could be read both ways was taken, if nothing in the file settled it."""

    def read(self, text: str, is_whole: bool = False) -> float | None:
        """Returns None for what is not a number, such as `n/a`. `is_whole` says that the unit has no fractions."""
        text = _SPACES.sub("", text.strip())
        if "," in text or "." in text:
            if not (_GROUPED.fullmatch(text) or _PLAIN.fullmatch(text)):
                return None
            given, mark = text, decimal_mark(text) or self.mark
            used = mark or ("," if is_whole and "." in text else ".")
            text = text.replace(_OTHER[used], "").replace(used, ".")
            if not (mark or self.guess):
                self.guess = f"nothing shows which mark is the decimal one, so {given} was read as {text}"
        try:
            return value if math.isfinite(value := float(text)) else None
        except ValueError:
            return None
