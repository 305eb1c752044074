"""The user's own source files, which travel with a problem that imports them."""

import sys
from collections.abc import Iterable

from agent_runtime.units import show_bytes

MOST_FILES, MOST_BYTES, LONGEST_PATH = 500, 2_000_000, 240
FILES_HELP = 'The text of your own modules that it imports, by path, such as {"pkg/ops.py": TEXT}.'
KERNEL_FILES_HELP = "As `files`, for the modules that only the kernel imports."
_FRAMEWORKS = ("torch", "functorch", "torchgen", "triton", "tilelang", "numpy", "mindspore")
_TORCH_NEEDS = ("sympy", "mpmath", "networkx", "jinja2", "filelock", "fsspec", "typing_extensions")
_OURS = ("fusewright", "gpu_runner", "agent_runtime", "cloudpickle", "pydantic")
RESERVED = frozenset((*sys.stdlib_module_names, "__main__", *_FRAMEWORKS, *_TORCH_NEEDS, *_OURS))
"""The top-level names that always mean the library, since the code that judges a kernel depends on them."""


def top_name(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def top_names(paths: Iterable[str]) -> str:
    """Lists the packages and top-level modules that the files make up."""
    return ", ".join(dict.fromkeys(map(top_name, paths)))


def checked(files: dict[str, str]) -> dict[str, str]:
    """Returns the files in order. Their paths come from a caller and are written to a runner's disk."""
    for path in files:
        is_module = path.endswith(".py") and all(part.isidentifier() for part in path[:-3].split("/"))
        if not is_module or len(path.encode()) > LONGEST_PATH:
            raise ValueError(f"{path[:80]!r} is not a module's path, such as 'helpers.py' or 'pkg/ops.py'")
        if top_name(path) in RESERVED:
            raise ValueError(f"{path} would hide the library `{top_name(path)}`; rename it")
    if is_too_much(len(files), sum(len(text.encode()) for text in files.values())):
        raise ValueError(f"they are over {limits()}")
    return dict(sorted(files.items()))


def is_too_much(count: int, size_bytes: int) -> bool:
    return count > MOST_FILES or size_bytes > MOST_BYTES


def limits() -> str:
    return f"the limit of {MOST_FILES} files and {show_bytes(MOST_BYTES)}"
