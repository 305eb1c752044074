"""What a kernel asks of a GPU that is absent, and the rule that ranks two such kernels.

The rule charges everything in bytes of memory traffic, at roughly the rates of a data-centre GPU. It ranks, and is
never turned into a time.
"""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from agent_runtime.contracts.base import Contract
from agent_runtime.units import show_bytes

CLEARLY = 0.85
"""A scorecard is clearly better if its charge is under this share of the other's."""
LAUNCH_BYTES = 4_000_000
ACCESS_BYTES = 250_000
"""The charge for each load or store that a block makes after the one before."""
OPERATIONS_PER_BYTE, CACHED_PER_BYTE = 16, 4
PYTORCH_PASSES = 2
"""The passes inside a PyTorch operator cannot be seen, so one that is no matmul is charged this many."""
_THREADS, _BLOCKS, _REGISTERS, _BUSY_THREADS = 2048, 32, 65536, 128
"""What one multiprocessor holds, and the fewest threads that keep it busy."""
_MOST_SHOWN = 12


class ScoredLaunch(Contract):
    name: str
    by_pytorch: bool = False
    is_matmul: bool = False
    """Whether it is PyTorch's call of a matmul, a convolution or attention."""
    bytes_moved: NonNegativeInt | None = None
    """This is None where the code cannot be followed, which is so for every language but Triton."""
    bytes_requested: NonNegativeInt = 0
    """The bytes moved if no cache served a repeat."""
    is_complete: bool = True
    """False if it may move more than was counted."""
    operations: NonNegativeFloat = 0
    """Operations on single elements. A multiply-add on tensor cores counts as a fraction of one."""
    blocks: NonNegativeInt = 0
    busy_blocks: NonNegativeFloat = 0
    """The whole work over the busiest block's, so that blocks with nothing to do count for nothing."""
    accesses: NonNegativeInt = 0
    """The loads and stores that the busiest block makes in turn."""
    threads: NonNegativeInt | None = None
    registers: NonNegativeInt | None = None
    spilled_bytes: NonNegativeInt = 0

    def charges(self, processors: int, least_bytes: int) -> dict[str, float]:
        """Returns the charge for each thing that may bound the launch. The largest is the one that counts."""
        moved = least_bytes if self.bytes_moved is None else self.bytes_moved
        arithmetic = self.operations / OPERATIONS_PER_BYTE
        if self.by_pytorch:
            return {"memory": moved * (1 if self.is_matmul else PYTORCH_PASSES), "arithmetic": arithmetic}
        threads, busy = self.threads or _BUSY_THREADS, max(self.busy_blocks, 1)
        filled = min(1, busy / processors, busy * threads / (processors * _BUSY_THREADS))
        resident = max(1, min(_BLOCKS, _THREADS // threads, _REGISTERS // (threads * (self.registers or 1))))
        charges = {
            "memory": moved + self.spilled_bytes * threads * self.blocks,
            "repeated loads": self.bytes_requested / CACHED_PER_BYTE,
            "arithmetic": arithmetic,
        }
        charges["idle multiprocessors"] = max(charges.values()) / filled
        charges["serial accesses"] = self.accesses * ACCESS_BYTES * max(1, busy / (processors * resident))
        return charges

    def __str__(self) -> str:
        moved = "bytes not counted" if self.bytes_moved is None else f"moves {show_bytes(self.bytes_moved)}"
        moved += "" if self.is_complete or self.bytes_moved is None else " or more"
        if self.by_pytorch:
            return f"{self.name} (PyTorch): {moved}"
        facts = [moved, f"{self.blocks:,} blocks" + (f" of {self.threads} threads" if self.threads else "")]
        facts += [f"work for {self.busy_blocks:,.0f} of them"] if self.busy_blocks < self.blocks / 2 else []
        facts += [f"{self.registers} registers"] if self.registers else []
        facts += [f"{self.spilled_bytes} bytes spilled a thread"] if self.spilled_bytes else []
        return f"{self.name}: {', '.join(facts)}"


class Scorecard(Contract):
    """One call at the problem's real shapes. Under `backward` that is both passes."""

    launches: tuple[ScoredLaunch, ...]
    least_bytes: NonNegativeInt
    """The inputs and weights that it uses, read once, and its results, written once."""
    processors: PositiveInt

    @property
    def charge(self) -> float:
        """Returns the figure by which scorecards are ranked. Lower is better."""
        return sum(LAUNCH_BYTES + max(k.charges(self.processors, self.least_bytes).values()) for k in self.launches)

    @property
    def is_counted(self) -> bool:
        return all(launch.bytes_moved is not None for launch in self.launches)

    @property
    def is_unbeatable(self) -> bool:
        """Returns whether even one launch that moves the least bytes would not be clearly better."""
        return LAUNCH_BYTES + max(self.least_bytes, 4 * ACCESS_BYTES) >= CLEARLY * self.charge

    def beats(self, other: "Scorecard") -> bool:
        """A kernel cannot win by hiding work from the count, or by handing more of it to PyTorch."""
        if not all(launch.is_complete for launch in self.launches) or (other.is_counted and not self.is_counted):
            return False
        ours, theirs = (sum(k.by_pytorch and not k.is_matmul for k in card.launches) for card in (self, other))
        if ours > theirs and len(self.launches) >= len(other.launches):
            return False
        return self.charge < CLEARLY * other.charge

    def __str__(self) -> str:
        count, moved = len(self.launches), sum(launch.bytes_moved or 0 for launch in self.launches)
        facts = [f"{count} launch{'' if count == 1 else 'es'}"]
        at_least = "" if all(launch.is_complete for launch in self.launches) else "at least "
        facts.append(f"{at_least}{show_bytes(moved)} moved" if self.is_counted else "bytes not counted")
        if registers := max((launch.registers or 0 for launch in self.launches), default=0):
            spilled = max(launch.spilled_bytes for launch in self.launches)
            facts += [f"up to {registers} registers", f"{spilled} bytes spilled" if spilled else "no spills"]
        for launch in self.launches:
            if self._bound(launch) in ("idle multiprocessors", "serial accesses"):
                facts.append(f"{self._bound(launch)} in {launch.name}")
        left = ", ".join(dict.fromkeys(launch.name for launch in self.launches if launch.by_pytorch))
        return ", ".join([*dict.fromkeys(facts), f"{left or 'nothing'} left to PyTorch"])

    def report(self) -> str:
        """Returns the whole scorecard, with a line for each of the dearest launches."""

        def charge(launch: ScoredLaunch) -> float:
            return LAUNCH_BYTES + max(launch.charges(self.processors, self.least_bytes).values())

        dearest = sorted(self.launches, key=charge, reverse=True)[:_MOST_SHOWN]
        lines = [f"- {k}; charged {show_bytes(charge(k))}, mostly for {self._bound(k)}" for k in dearest]
        whole = f"Charge: {show_bytes(self.charge)}. The least to move is {show_bytes(self.least_bytes)}."
        return "\n".join([f"{self}.", whole, *lines])

    def _bound(self, launch: ScoredLaunch) -> str:
        charges = launch.charges(self.processors, self.least_bytes) | {"the launch": LAUNCH_BYTES}
        return max(charges, key=charges.__getitem__)
