"""The requests and the answers of the analysis agents."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator
from pydantic.json_schema import SkipJsonSchema

from agent_runtime.analysis.digest import Digest, Origin
from agent_runtime.contracts.base import Contract

Bound = Literal[
    "launch", "bandwidth", "gemm", "compute", "latency", "communication", "transfer", "host", "throttling", "unknown"
]
Route = Literal["profile", "analyse", "recommend", "diagnose"]
Direction = Literal["improved", "regressed", "neutral"]
Peak = Annotated[float, Field(gt=0, lt=1e9)]
MOST_FILES = 200


class Document(Contract):
    """A file's contents. It is never a path: an agent opens no file."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(default="file", max_length=300, description="Only a label.")
    text: str | None = None
    base64: str | None = Field(default=None, description="In place of `text`, for a .gz or a database.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if isinstance(given, dict) and "path" in given:
            raise ValueError("an agent opens no path; send the file's `text` or `base64`")
        return {"text": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _has_contents(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError("give either `text` or `base64`")
        return self


def _form(given: Any) -> str:
    return "digest" if isinstance(given, Digest) or (isinstance(given, dict) and "origins" in given) else "file"


Files = Annotated[
    tuple[
        Annotated[
            Annotated[Document, Tag("file")] | Annotated[SkipJsonSchema[Digest], Tag("digest")], Discriminator(_form)
        ],
        ...,
    ],
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
    Field(max_length=MOST_FILES),
]


class Options(Contract):
    device: str | None = Field(default=None, max_length=100, description="Such as H100, if the files do not say.")
    peak_gb_s: Peak | None = Field(default=None, description="The memory's bandwidth.")
    peak_tflops: Peak | None = None
    link_gb_s: Peak | None = Field(default=None, description="One way, to all of a GPU's peers.")
    advanced: bool = Field(default=False, description="Also suggest loop pragmas.")


class Inquiry(Options):
    model_config = ConfigDict(extra="forbid")

    files: Files = Field(default=(), description="About one run: traces, counters, logs, source, receipts, digests.")
    baseline: Files = Field(default=(), description="An earlier run, to compare with.")
    question: str = Field(default="", max_length=2000)
    route: Route | None = Field(default=None, description="For the root, in place of its rules.")
    explain: bool = Field(default=False, description="Have a model add an explanation.")


class Case(Options):
    """An inquiry whose files have been read."""

    run: Digest
    baseline: Digest | None = None

    def inquiry(self) -> Inquiry:
        options = {name: getattr(self, name) for name in Options.model_fields}
        return Inquiry(files=(self.run,), baseline=(self.baseline,) if self.baseline else (), **options)


class Finding(Contract):
    topic: str
    kernel: str = ""
    text: str
    figures: dict[str, float] = {}
    change: str | None = None
    """A key of `knowledge/changes.yaml`."""
    saves_us: float | None = None
    """The most that the change could save of the whole run, or None if the input does not support a figure."""


class Lack(Contract):
    """Something that the input does not hold, so that a topic could not be judged."""

    topic: str
    what: str
    how: str = ""


class Explained(Contract):
    version: int = 1
    summary: str = ""
    explanation: str = ""
    """An LLM's explanation, if one was asked for. Nothing else here comes from an LLM."""
    notes: tuple[str, ...] = ()


class Findings(Explained):
    findings: tuple[Finding, ...] = ()
    missing: tuple[Lack, ...] = ()


class Hot(Contract):
    name: str
    label: str
    shapes: str
    calls: int
    total_us: float
    typical_us: float
    share: float
    """The kernel's share of the whole run's time."""
    bound: Bound


class HotKernels(Contract):
    kernels: tuple[Hot, ...]


class Bottleneck(Contract):
    bottleneck: Bound
    evidence: str
    shares: dict[Bound, float] = {}
    """The share of the whole run's time that each kind of bottleneck takes."""


class Analysis(Findings, Bottleneck):
    device: str = ""
    time_us: float = 0
    hot: tuple[Hot, ...] = ()


class Change(Contract):
    change: str
    title: str
    how: str
    because: tuple[str, ...]
    speedup: float | None
    """The most that the whole run could gain, if `assumes` holds. It is a prediction, and gains do not multiply."""
    saves_us: float | None
    assumes: str


class Changes(Contract):
    changes: tuple[Change, ...]


class Recommendation(Explained, Changes):
    analysis: Analysis


class KernelDiff(Contract):
    name: str
    label: str
    shapes: str = ""
    verdict: Direction
    before_us: float
    after_us: float
    """Both times are typical totals, over as many steps as the baseline has."""
    change: float | None
    """The relative change in time, so 0.15 is 15% slower. It is None if only one run has the kernel."""
    reason: str = ""


class Comparison(Findings):
    verdict: Direction | Literal["undecided"]
    """This is `regressed` if any kernel regressed, unless others make up for it."""
    change: float | None = None
    """The relative change in the time of all kernels together."""
    kernels: tuple[KernelDiff, ...] = ()


class Narration(Explained):
    verdict: Literal["accepted", "rejected", "improved", "regressed", "neutral", "undecided"]
    story: tuple[str, ...] = ()
    comparison: Comparison | None = None


class Routing(Contract):
    route: Route | None
    routed_by: str


class Collecting(Contract):
    collect: tuple[Lack, ...] = ()


class Report(Explained, Collecting):
    route: Route
    routed_by: str
    files: tuple[Origin, ...] = ()
    baseline: tuple[Origin, ...] = ()
    bottleneck: Bound | None = None
    analysis: Analysis | None = None
    changes: tuple[Change, ...] = ()
    narration: Narration | None = None
