"""Decodes text, and makes it safe to print."""

import re

from agent_runtime.errors import InputError

UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def indented(text: str) -> str:
    """Indents all lines but the first, so that none of them can pass for a log entry of its own."""
    return "\n    ".join(map(one_line, text.split("\n")))
