"""Text as editors and shells save it."""

import re


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell writes."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)


def without_passwords(text: str) -> str:
    """Those that are written into URLs."""
    return re.sub(r"(?<=://)[^/@\s]+(?=@)", "[key]", text)
