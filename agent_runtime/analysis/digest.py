"""A digest summarises a run's profiles. It is small enough to send, and holds enough for every analysis."""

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
MATMULS = frozenset({"gemm", "convolution", "attention"})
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
    """Both rates are peaks that the file itself gives."""


class Times(Contract):
    """How long a call takes. Calls that cycle through several sizes count once for each cycle, at their mean."""

    quantiles_us: tuple[Amount, ...] = Field(min_length=1)
    """The quantiles are evenly spaced, from the minimum to the maximum."""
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
    shapes: str = ""
    dtype: str = ""
    calls: int = Field(default=1, ge=1, le=2**62)
    total_us: Amount = 0
    critical_us: Amount | None = None
    """The part of `total_us` that is on the critical path, if there is a timeline."""
    times: Times | None = None
    flops: Amount | None = None
    bytes: Amount | None = None
    """`flops` and `bytes` are the least work that one call must do."""
    ranks: Count = 0
    counters: dict[str, Amount] = {}
    """The counters of one call, by their names in `knowledge/counters.yaml`."""

    @property
    def typical_us(self) -> float:
        return self.times.at(0.5) if self.times else self.total_us / self.calls

    @property
    def felt_us(self) -> float:
        """Returns what the run would save if this kernel took no time."""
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
    """The total size of the host's blocks that come fresh from the operating system."""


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
    """The lengths of the gaps before the kernels."""
    exposed_collectives_us: Amount = 0
    exposed_transfers_us: Amount = 0
    """Both exposed times are the part that no kernel overlaps."""
    critical_host_us: Amount = 0
    steps: Count = 0
    step_times: Times | None = None
    runtime: dict[str, Spent] = {}
    """The host's calls into the driver: `launch`, `graph`, `sync`, `allocation` and `other`."""
    chains: tuple[Chain, ...] = ()
    attention: tuple[Chain, ...] = ()
    """The chains that are a matmul, a softmax and a matmul."""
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
    """Each of the three shares is None if the log does not record that reason for throttling."""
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
    """What a receipt or a verdict says of a kernel."""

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
    origins: tuple[Origin, ...]
    device: Device = Device()
    kernels: tuple[Kernel, ...] = ()
    """The kernels are sorted by total time, the longest first."""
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
        """Returns the run's time without warm-up, which shares and gains are relative to."""
        return max(self.timeline.span_us - self.timeline.warm_up_us, 0) if self.timeline else self.kernels_us
