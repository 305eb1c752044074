"""Reads the time that an LLM expects a kernel to take."""

import re

_TIME = re.compile(r"(\d[\d,]*\.?\d*|\.\d+)\s*(ns|[u\u00b5\u03bc]s|ms|s|microseconds?|milliseconds?|seconds?)\b")
_MILLISECONDS = {"ns": 1e-6, "ms": 1, "millisecond": 1, "s": 1000, "second": 1000}


def time_ms_in(text: str) -> float | None:
    """Returns the first time on the text's first line. Of a range, such as `80-120 us`, that is the upper end."""
    if not (found := _TIME.search(text.partition("\n")[0])):
        return None
    unit = found[2].replace("seconds", "second")
    return float(found[1].replace(",", "")) * _MILLISECONDS.get(unit, 1e-3) or None
