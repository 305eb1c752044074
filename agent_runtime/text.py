"""Decodes text, and makes it safe to print."""

import re
import textwrap

from agent_runtime.errors import InputError

UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
LONGEST_LINE = 900


def utf8_text(data: bytes, name: object) -> str:
    """Decodes UTF-8, with or without a BOM. `name` says what the data is, for the error."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name} is not UTF-8 (byte {error.start} is invalid); save it as UTF-8, "
            "in PowerShell with `Out-File -Encoding utf8`"
        ) from None


def without_passwords(text: str) -> str:
    """Hides the passwords that are written into URLs."""
    return re.sub(r"(?<=://)[^/@\s]+(?=@)", "[key]", text)


def one_line(text: str) -> str:
    """Escapes line breaks, terminal codes and direction overrides, so that the text cannot forge output."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, most: int = LONGEST_LINE) -> str:
    """Cuts the middle out of each overlong line, since a message often ends with its cause or with what to do."""

    def cut(line: str) -> str:
        head, tail = 2 * most // 3, most // 4
        return f"{line[:head]} [{len(line) - head - tail:,} more characters] {line[-tail:]}"

    return "\n".join(line if len(line) <= most else cut(line) for line in text.split("\n"))


def paragraphs(*texts: str) -> str:
    """Lays texts out for a terminal or a notebook, each from a new line. An empty one is left out."""
    lines = (shortened(one_line(text)) for text in texts if text)
    return "\n".join(textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False) for line in lines)


def indented(text: str) -> str:
    """Indents all lines but the first, so that none of them can pass for a log entry of its own."""
    return "\n    ".join(map(one_line, text.split("\n")))
