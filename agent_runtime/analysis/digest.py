"""What is kept of a run's profiles: small enough to send, and enough for every analysis."""

from typing import Annotated, Literal

from pydantic import Field

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.problem import Machine
from agent_runtime.contracts.verdict import Evidence, GateResult, Timing

Amount = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, le=2**62)]
Kind = Literal[
    "gemm",
    "convolution",
    "attention",
    "elementwise",
    "reduction",
    "normalization",
    "copy",
    "transfer",
    "collective",
    "overhead",
    "other",
]
Vendor = Literal["nvidia", "amd", "cpu", ""]
Language = Literal["cuda", "hip", "cpp", "triton", "python"]
PRODUCTS = frozenset({"gemm", "convolution", "attention"})
STREAMING = frozenset({"elementwise", "reduction", "normalization", "copy"})


class Origin(Contract):
    name: str
    format: str


class Device(Contract):
    vendor: Vendor = ""
    name: str = ""
    architecture: str = ""
    processors: Count = 0
    bytes_per_s: Amount | None = None
    flops_per_s: Amount | None = None
    """Like `bytes_per_s`, a peak that the file itself gives."""


class Times(Contract):
    """How long a call takes. Calls that cycle through several sizes count once for each cycle, at their mean."""

    quantiles_us: tuple[Amount, ...] = Field(min_length=1)
    """Evenly spaced, from the least to the most."""
    repeats: Count = 1

    def at(self, quantile: float) -> float:
        whole, part = divmod(min(max(quantile, 0), 1) * (len(self.quantiles_us) - 1), 1)
        low = self.quantiles_us[int(whole)]
        return low + part * (self.quantiles_us[int(whole) + 1] - low) if part else low


class Kernel(Contract):
    """All the calls of one kernel at one shape. In a trace with no device, an operator."""

    name: str
    kind: Kind = "other"
    operator: str = ""
    """The one that launched it."""
    shapes: str = ""
    dtype: str = ""
    calls: int = Field(default=1, ge=1, le=2**62)
    total_us: Amount = 0
    critical_us: Amount | None = None
    """The part of that on the critical path, where there is a timeline."""
    times: Times | None = None
    flops: Amount | None = None
    bytes: Amount | None = None
    """Like `flops`, what one call must do at least."""
    ranks: Count = 0
    """Of a collective."""
    counters: dict[str, Amount] = {}
    """For one call, by the names in `knowledge/counters.yaml`."""

    @property
    def typical_us(self) -> float:
        return self.times.at(0.5) if self.times else self.total_us / self.calls

    @property
    def felt_us(self) -> float:
        """What the run would save if it took no time."""
        return self.total_us if self.critical_us is None else self.critical_us


class Gap(Contract):
    at_us: Amount
    length_us: Amount
    before: str = ""
    during: str = ""


class Chain(Contract):
    """Kernels that ran back to back, over all the times that they did."""

    names: tuple[str, ...]
    runs: Count
    launches: Count
    total_us: Amount
    removable_us: Amount


class Spent(Contract):
    calls: Count = 0
    total_us: Amount = 0


class Allocations(Contract):
    peak_bytes: Amount
    large: Count
    large_bytes: Amount
    """On the host, in blocks that come fresh from the operating system."""


class Timeline(Contract):
    on_device: bool
    span_us: Amount
    busy_us: Amount
    warm_up_us: Amount = 0
    """What first calls took beyond later ones. It is in `span_us` and in nothing else."""
    short_gaps_us: Amount = 0
    queued_gaps_us: Amount = 0
    """The part of the short gaps in which the next kernel had already been launched."""
    long_gaps_us: Amount = 0
    longest_gaps: tuple[Gap, ...] = ()
    waits: Count = 0
    wait_times: Times | None = None
    """Of the gap before each kernel."""
    exposed_collectives_us: Amount = 0
    exposed_transfers_us: Amount = 0
    """Like collectives, the part that no kernel overlaps."""
    critical_host_us: Amount = 0
    steps: Count = 0
    step_times: Times | None = None
    runtime: dict[str, Spent] = {}
    """The host's calls into the driver: `launch`, `graph`, `sync`, `allocation` and `other`."""
    chains: tuple[Chain, ...] = ()
    attention: tuple[Chain, ...] = ()
    """A product, a softmax and a product."""
    allocations: Allocations | None = None
    has_stacks: bool = False


class Monitored(Contract):
    """One GPU in a log of nvidia-smi or amd-smi. Shares and means are over the samples in which it had work."""

    gpu: str
    samples: Count
    busy: Count
    thermal_share: Amount | None = None
    power_share: Amount | None = None
    unexplained_share: Amount | None = None
    """Like the two above, None if the log does not record that reason."""
    at_limit_share: Amount | None = None
    hottest_c: Amount | None = None
    most_w: Amount | None = None
    limit_w: Amount | None = None
    mean_mhz: Amount | None = None
    top_mhz: Amount | None = None


class Mark(Contract):
    """Something that a kernel's source shows, by the names in `knowledge/source.yaml`."""

    what: str
    line: Count
    text: str


class Code(Contract):
    name: str
    language: Language
    marks: tuple[Mark, ...] = ()


class Judged(Contract):
    """A receipt or a verdict."""

    subject: str
    summary: str = ""
    accepted: bool
    undecided: str | None = None
    evidence: Evidence = "unchecked"
    isolation: str = ""
    machine: Machine | None = None
    gates: tuple[GateResult, ...] = ()
    timing: Timing | None = None
    remarks: tuple[str, ...] = ()


class Digest(Contract):
    fusewright_digest: Literal[1] = 1
    """The format's version."""
    origins: tuple[Origin, ...]
    device: Device = Device()
    kernels: tuple[Kernel, ...] = ()
    """The longest first."""
    timeline: Timeline | None = None
    monitored: tuple[Monitored, ...] = ()
    code: tuple[Code, ...] = ()
    judged: tuple[Judged, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def kernels_us(self) -> float:
        return sum(kernel.total_us for kernel in self.kernels)

    @property
    def whole_us(self) -> float:
        """What shares and gains are of."""
        return max(self.timeline.span_us - self.timeline.warm_up_us, 0) if self.timeline else self.kernels_us
