"""The child that samples a running CPU kernel, and disassembles the libraries that it built."""

import ctypes
import os
import subprocess
import time
from collections import Counter, defaultdict
from pathlib import Path

from agent_runtime.errors import UndecidedError
from gpu_runner.compiler.runtime.build import _build
from gpu_runner.measure.schedules import Timer
from gpu_runner.service.workbench.loops import hot_loops, instructions_of

SAMPLING_S = 0.8
_LIBRARIES = {
    "gomp": "OpenMP, waiting for other threads",
    "libomp": "OpenMP, waiting for other threads",
    "libtorch": "PyTorch",
    "libc10": "PyTorch",
    "python": "Python",
    "libm.": "libm",
    "libc.": "libc (copies, and page faults)",
}


class Sampler(Timer):
    def profile(self, slot: int, probe: str) -> str:
        """Returns where the kernel's processor time goes, with the instructions of its hottest loops."""
        ctypes.CDLL(probe).use_pool()  # The allocator that timings use.
        own, elsewhere = defaultdict[str, Counter[int]](Counter), Counter[str]()
        samples = self._samples(slot)
        for file, address in samples:
            if file.startswith((self.folder, os.environ["FUSEWRIGHT_CACHE"])):
                own[file][address] += 1
            else:
                elsewhere[next((name for part, name in _LIBRARIES.items() if part in Path(file).name), "other")] += 1
        shares = Counter({"your C++": sum(sum(hits.values()) for hits in own.values())}) + elsewhere
        told = [
            f"{name} {count / len(samples):.0%}" for name, count in shares.most_common() if count * 100 > len(samples)
        ]
        code = [instruction for file, hits in own.items() for instruction in instructions_of(_disassembly(file), hits)]
        return "\n\n".join([f"Of {len(samples)} samples: {'; '.join(told)}.", *hot_loops(code, len(samples))])

    def _samples(self, slot: int) -> list[tuple[str, int]]:
        native = _build(Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8"))
        native.locate.restype = ctypes.c_char_p
        until = time.monotonic() + SAMPLING_S
        native.start()
        while time.monotonic() < until:
            self.models[slot](*self.inputs)
        address = ctypes.c_size_t()
        return [(os.fsdecode(native.locate(k, ctypes.byref(address))), address.value) for k in range(native.stop())]


def _disassembly(file: str) -> str:
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", file]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise UndecidedError(f"the kernel cannot be disassembled here; objdump comes with binutils ({error})") from None
