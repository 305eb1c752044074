"""The versions of the packages that toolchains consist of."""

import contextlib
from collections.abc import Sequence
from importlib import metadata

from agent_runtime.errors import UndecidedError
from gpu_runner.settings import interpreter_variable


def installed(names: Sequence[str], toolchain: str, advice: str) -> dict[str, str]:
    """Returns the version of the first of these packages that is installed, under the first name."""
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return {names[0]: metadata.version(name)}
    raise UndecidedError(
        f"{names[0]} is not installed. {advice} {interpreter_variable(toolchain)} can name another environment."
    )
