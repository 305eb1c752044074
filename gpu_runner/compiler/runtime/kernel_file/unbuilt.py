"""What kernel.py does when it cannot be built. Everything below the imports is copied into it."""

import os
import sys
import traceback
from typing import Any

_build_failures: list[BaseException] = []


class _Unbuilt:
    """Records the error being handled, and replaces what was not built so that the rest of this file can load."""

    is_loading = True

    def __init__(self, builders: tuple[str, ...] = ()) -> None:
        """Given `builders`, only an error from inside a function of such a name is a failure to build."""
        _, error, frames = sys.exc_info()
        is_other = builders and not any(frame.f_code.co_name in builders for frame, _ in traceback.walk_tb(frames))
        if error is None or is_other or os.environ.get("FUSEWRIGHT_STRICT") == "1":
            raise
        _build_failures.append(error)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_loading:  # A launch that did nothing would leave its output unwritten.
            raise RuntimeError(self.cause())
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __iter__(self) -> Any:
        return iter(())

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __or__ = __call__

    @staticmethod
    def cause() -> str:
        first, *others = str(_build_failures[0]).strip().splitlines() or [repr(_build_failures[0])]
        detail = next((line.partition("error: ")[2] for line in others if "error: " in line), "".join(others[:1]))
        text = " ".join([first, detail.strip()]).strip(" :")
        return f"the kernel cannot be built here ({text[:200]}{'...' if text[200:] else ''})"
