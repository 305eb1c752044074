"""Parses and prints sizes, times and counts."""

import re
from typing import Any

from pydantic import BeforeValidator

from agent_runtime.errors import InputError


def parse_bytes(text: str) -> int:
    """Parses `64MB`, `1.5 GiB`, `512k` or a plain number. MB is 10^6 bytes and MiB is 2^20."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")) if found else 0
    if size <= 0:
        raise InputError(f"{text!r} is not a size; write it like 64MB or 1.5GiB")
    return size


def _size(value: Any) -> Any:
    try:
        return parse_bytes(value) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error)) from None


Size = BeforeValidator(_size)


def show_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def show_time(milliseconds: float) -> str:
    if milliseconds < 0.9995:
        return f"{milliseconds * 1000:.3g} us"
    if milliseconds < 999.5:
        return f"{milliseconds:.3g} ms"
    return f"{milliseconds / 1000:.3g} s" if milliseconds < 999_500 else f"{milliseconds / 1000:,.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
