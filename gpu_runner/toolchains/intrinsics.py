"""Precompiles the header of the processor's intrinsics, which is most of the time that GCC takes over a small kernel.

With the folder in CPATH, GCC loads that in place of the header. It builds the same library either way, and it ignores
one that another compiler made, or that was made with other flags.
"""

import contextlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from agent_runtime.contracts.problem import sha256
from gpu_runner.compiler.backends.cpp.library import INCLUDES

_HEADERS = {"x86_64": "immintrin.h", "aarch64": "arm_neon.h"}
LIMIT_S = 120


def precompiled_intrinsics(lasting: str, version: str) -> Path | None:
    """Returns a folder in `lasting` for the compiler of this version, or None if it cannot use one. Builds are then
    only slower."""
    from gpu_runner.compiler.runtime.build import _compiler  # Late, since it imports torch.

    name, command = _HEADERS.get(platform.machine()), [*_compiler(), "-fPIC"]
    if not name or "clang" in version:
        return None
    folder = Path(lasting, f"intrinsics-{sha256(repr((command, version, INCLUDES)))[:16]}")
    if not folder.is_dir():
        # The rename fails if another process has finished first.
        with contextlib.suppress(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory(dir=lasting) as own:
            (made := Path(own, "made")).mkdir()
            (source := Path(own, "includes.h")).write_text(f"{INCLUDES}\n")
            arguments = ["-x", "c++-header", str(source), "-o", str(made / f"{name}.gch")]
            subprocess.run([*command, *arguments], capture_output=True, check=True, timeout=LIMIT_S)
            (made / name).write_text(f"#include_next <{name}>\n")  # GCC looks for a second inclusion beside the first.
            for path in made.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())  # Half a header, after a power cut, would fail every build.
            made.rename(folder)
    return folder if folder.is_dir() else None
