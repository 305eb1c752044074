"""What is counted of one launch, and of a whole call."""

from collections import Counter
from dataclasses import dataclass, field

from gpu_runner.measure.traffic.footprint import Bytes


@dataclass(frozen=True)
class Launch:
    name: str
    is_triton: bool
    reads: dict[str, Bytes]
    """By the name of the parameter that passes the tensor."""
    writes: dict[str, Bytes]
    config: str = ""
    load_widths: dict[int, int] = field(default_factory=dict)
    """The bytes that are requested at each width, which is in bytes a thread."""
    tensor_cores: str | None = None
    assumptions: tuple[str, ...] = ()
    is_complete: bool = True
    """False if it may move more than was counted."""
    operations: float = 0
    busy_programs: float = 0
    """The whole work over the busiest program's."""
    accesses: int = 0
    """The most loads and stores that one program makes."""

    @property
    def bytes(self) -> Bytes:
        return sum((*self.reads.values(), *self.writes.values()), Bytes())


@dataclass(frozen=True)
class Traffic:
    launches: tuple[Launch, ...]
    spilled_bytes: int
    """The most that a thread spills, in any config that fits the target."""
    largest_scratch: int
    """The elements of the largest tensor that is written, and is neither an input nor a result."""

    @property
    def bytes(self) -> Bytes:
        return sum((launch.bytes for launch in self.launches), Bytes())

    @property
    def load_width(self) -> int | None:
        """The width at which Triton's loads request the most bytes, and of equals the narrowest."""
        widths = sum((Counter(launch.load_widths) for launch in self.launches), Counter[int]())
        return max(sorted(widths), key=widths.__getitem__, default=None)


@dataclass(frozen=True)
class Needs:
    """What a problem itself asks for."""

    least_bytes: int
    """Each input and weight that it uses is read once, and each result is written once."""
    scores: int | None
    """If it has attention, the elements of the smallest matrix of scores."""
