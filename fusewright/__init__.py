"""Fusewright turns PyTorch code into a faster kernel, and proves it.

What it exports is listed in `exports`, and is imported on first use: the command must handle Ctrl-C before then.
"""

import importlib.util

from agent_runtime.version import VERSION

__version__ = VERSION
TYPE_CHECKING = False  # Importing `typing` takes longer than all else here.
if TYPE_CHECKING:
    from fusewright.exports import *  # noqa: F403
else:

    def __getattr__(name):
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            exports = importlib.import_module(f"{__name__}.exports")
            if name in ("__all__", *exports.__all__):
                return globals().setdefault(name, getattr(exports, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
