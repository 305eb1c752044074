"""The accelerators that a kernel can be compiled for in their absence, and what each allows a launch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from agent_runtime.contracts.problem import Absent
from agent_runtime.contracts.verdict import Resources

MOST_THREADS, CUDA_BLOCK_REGISTERS = 1024, 65536
_KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    product: str
    shared_bytes: int
    """The most shared memory that one block can have."""
    processors: int
    l2_bytes: int
    device: str = "cuda"
    warp: int = 32
    grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    programs: int | None = None
    """The limit on a whole grid."""
    resident_threads: int = 2048
    """The most threads that one multiprocessor holds."""
    aliases: tuple[str, ...] = ()
    """Other products with this architecture."""

    @property
    def capability(self) -> tuple[int, int] | None:
        return divmod(int(self.name[3:]), 10) if self.name.startswith("sm_") else None

    def absent(self, has_emulator: bool) -> Absent:
        return Absent(device=self.device, target=self.name, name=self.product, has_stand_in=has_emulator)

    def excesses(self, launch: Resources) -> Iterator[str]:
        """Yields each reason for which the driver would refuse the launch."""
        asked = [
            (launch.shared_bytes, self.shared_bytes, "bytes of shared memory"),
            (launch.threads, MOST_THREADS, "threads in a block"),
            *((n, most, f"blocks along {axis}") for n, most, axis in zip(launch.grid, self.grid, "xyz", strict=False)),
            (launch.blocks, self.programs, "programs in a launch"),
        ]
        if self.capability and launch.threads and launch.registers:  # A warp is given its registers 256 at a time.
            warps = -(-launch.threads // self.warp)
            asked.append((warps * -(-launch.registers // 8) * 256, CUDA_BLOCK_REGISTERS, "registers in a block"))
        for count, most, what in asked:
            if count and most and count > most:
                yield f"{launch.label} needs {count:,} {what}, and {self.name} allows {most:,}"


TARGETS = {
    target.name: target
    for target in (
        Target("sm_90", "NVIDIA H100", 227 * _KIB, 132, 50 << 20, aliases=("H200", "GH200")),
        Target("sm_80", "NVIDIA A100", 163 * _KIB, 108, 40 << 20),
        Target("sm_86", "NVIDIA A10", 99 * _KIB, 72, 6 << 20, resident_threads=1536, aliases=("A10G", "RTX 3090")),
        Target("sm_89", "NVIDIA L40S", 99 * _KIB, 142, 96 << 20, resident_threads=1536, aliases=("L4", "RTX 4090")),
        Target("sm_100", "NVIDIA B200", 227 * _KIB, 148, 126 << 20, aliases=("GB200",)),
        Target("sm_120", "NVIDIA RTX 5090", 99 * _KIB, 170, 96 << 20, resident_threads=1536, aliases=("RTX 5080",)),
        Target("gfx942", "AMD MI300X", 64 * _KIB, 304, 4 << 20, warp=64),
        Target("ascend910b", "Ascend 910B", 192 * _KIB, 40, 192 << 20, device="npu", programs=65535),
    )
}
NVIDIA = tuple(name for name, target in TARGETS.items() if target.capability)


def canonical(target: str) -> str:
    """Returns a target's own name, given a spelling such as `SM90`, `sm_90a`, `H100` or `RTX 5090`."""
    for known in TARGETS.values():
        spellings = (known.name, f"{known.name}a", known.product, known.product.split()[-1], *known.aliases)
        if _plain(target) in map(_plain, spellings):
            return known.name
    return target.strip().lower()


def _plain(spelling: str) -> str:
    return re.sub(r"nvidia|geforce|amd|rtx|[\s_-]", "", spelling.lower())


def judging_device(device: str) -> str:
    """Returns where the reference runs and results are compared, which needs float64. An Ascend has none."""
    return device if device == "cuda" else "cpu"
