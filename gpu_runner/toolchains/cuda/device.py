"""The emulated GPU behind both the driver and the runtime. It checks each launch against the target, and runs it."""

import math
import re
from collections.abc import Sequence
from typing import Any

from agent_runtime.contracts.verdict import Resources
from gpu_runner.toolchains.cuda.ptx import Memory, Program, UnsupportedError
from gpu_runner.toolchains.cuda.ptx.translate import HAS_FENCES
from gpu_runner.toolchains.emulation import cubin
from gpu_runner.toolchains.emulation.base import CUT_CONFIG, Hardware

STATIC_SHARED_BYTES = 48 * 1024
MOST_THREADS_ALONG_Z = 64


class Function:
    """A loaded `__global__` function. `name` is its PTX entry, and `label` is what a verdict calls it."""

    def __init__(self, name: str, label: str, program: Program, image: bytes, source: str = "") -> None:
        self.name, self.label, self.program, self._lines = name, label, program, source.split("\n")
        self.usage = cubin.usage(image, name)
        self.allowed_shared_bytes = STATIC_SHARED_BYTES - self.usage.static_shared_bytes

    def located(self, fault: str) -> str:
        """Adds the function's name to a fault, and the line's text if the source is known."""
        found = re.match(r"at line (\d+)", fault)
        line = self._lines[int(found[1]) - 1].strip() if found and 0 < int(found[1]) <= len(self._lines) else ""
        return f"in {self.label}, {fault}" + (f", in `{line[:120]}`" if line else "")


class Device:
    def __init__(self, hardware: Hardware, runs: bool) -> None:
        """Unless it `runs`, launches are only checked and recorded, and memory is never touched."""
        self.hardware, self.runs = hardware, runs
        self.memory = Memory()

    def launch(self, function: Function, grid: Sequence[int], block: Sequence[int], dynamic: int, given: Any) -> None:
        """`dynamic` is the bytes of dynamic shared memory, and `given` an array of pointers to the arguments."""
        usage, label = function.usage, function.label
        is_cut = self.hardware.cut == label and grid[0] > 1
        if is_cut:
            grid = (min(grid[0] - 1, 2), *grid[1:])
        self.hardware.launch(
            Resources(
                kernel=label,
                config=CUT_CONFIG if is_cut else "",
                grid=tuple(grid),
                threads=math.prod(block),
                registers=usage.registers,
                spilled_bytes=usage.spilled_bytes,
                shared_bytes=usage.static_shared_bytes + dynamic,
            )
        )
        bound = function.program.most_threads(function.name)
        if min(*grid, *block) < 1 or block[2] > MOST_THREADS_ALONG_Z or math.prod(block) > bound:
            raise RuntimeError(f"{label} takes up to {bound} threads, and cannot run as {grid} of {block}")
        if dynamic > function.allowed_shared_bytes:
            raise RuntimeError(f"{label} asks for more than 48 kB of shared memory without opting in")
        if not self.runs:
            return
        if HAS_FENCES.search(function.program.ptx):
            self.hardware.blind_spots["its fences are trusted to order what its blocks share"] = None
        try:
            function.program.run(function.name, (*grid, *block, dynamic, self.hardware.backwards), given)
        except UnsupportedError as error:
            self.hardware.give_up(f"{label} uses {error}, which is not emulated")
        except RuntimeError as fault:
            raise RuntimeError(function.located(str(fault))) from None
