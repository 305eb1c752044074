"""Text as editors and shells save it."""


def decoded(data: bytes, errors: str = "strict") -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that PowerShell writes."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors)
