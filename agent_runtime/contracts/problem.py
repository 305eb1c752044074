"""What is to be optimised, and what the runner found out about it."""

import hashlib
import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, model_validator

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.own_files import checked
from agent_runtime.contracts.schedule import Partition
from agent_runtime.errors import InputError
from agent_runtime.text import one_line

FRAMEWORK_LABELS = {"torch": "PyTorch", "numpy": "NumPy", "mindspore": "MindSpore"}
FREEZE_HELP = "promise that the weights will not change, so that kernels and torch.compile may hold copies of them"
BACKWARD_HELP = "for training: the kernel also gives gradients, which are checked and timed with the forward pass"
FROM_HELP = "your own kernel to start from: it is mended if it is wrong, and sped up if it is right"
NOTHING_TO_DIFFERENTIATE = "has nothing to differentiate"
"""The words by which a suite knows that refusal."""
FROZEN = "The weights were promised not to change (--freeze), so copies of them may be held."
"""What the summary of a result says when that promise was made."""


def normalised(source: str) -> str:
    return re.sub(r"\r\n?", "\n", source).lstrip("\ufeff")


Source = Annotated[str, AfterValidator(normalised)]
"""A Python file's text, with LF line ends and no BOM however it was sent."""
Files = Annotated[dict[str, Source], AfterValidator(checked)]
"""Python files, by their paths from the folder that they are imported from."""


class LiveModule(Contract):
    """A module from the caller's own process, which stands in for a problem file."""

    path: str
    """A file that the caller wrote, holding a copy of the module and its example inputs for the gates."""
    graph: Graph
    skeleton: str = ""
    """Code that builds the module's layers and settings without its weights, for its kernel to be kept with."""
    calls: tuple[str, ...] = ()
    """Labels for the other calls in that file, which the gates check too: further examples, and other sizes."""
    call: int = 0
    """Which call is loaded. The first example is 0, and the others count from 1."""


class GivenKernel(Contract):
    """The user's own kernel, from which a run starts."""

    source: Source
    filename: Annotated[str, AfterValidator(one_line)] = "kernel.py"

    @classmethod
    def of(cls, source: str, filename: str) -> "GivenKernel":
        """Refuses a file that is no kernel at all, so that nothing is spent on mending it."""
        given = cls(source=source, filename=filename)
        if "ModelNew" not in source:
            raise InputError(f"{given.filename} has no `ModelNew`, so it is not a kernel to start from")
        return given


class Problem(Contract):
    source: Source
    filename: Annotated[str, AfterValidator(one_line)] = "problem.py"
    """The name is only ever shown: in errors, logs and the kernel's header."""
    files: Files = {}
    """The user's own modules that the source imports, and those that they import."""
    kernel_files: Files = {}
    """Those that only the user's kernel imports."""
    searched: tuple[str, ...] = ()
    """The folders in which a module that is imported was not found, for the error if the runner lacks it too."""
    overrides: dict[str, str] = {}
    """Module-level names, and the Python literals that replace their values."""
    fit_bytes: int | None = None
    eval: bool = False
    tf32: bool = False
    """Whether the matmuls of the kernel and the baselines may use TF32. The tolerance then allows for it."""
    freeze: bool = False
    """The user's promise that the weights will not change, which lets a kernel cache what it derives from them."""
    backward: bool = False
    """Whether the kernel must also give the gradients of the float inputs and of the trainable parameters."""
    dsl: str | None = None
    """None takes the DSL of the best device present."""
    target: str | None = None
    """If that hardware is absent, the kernel is compiled for it and its values are checked on the CPU."""
    framework: str = "torch"
    """Preparing a problem reads this from its text."""
    timeout_s: float = Field(default=60, gt=0)
    """The limit on any one call into the problem's or a kernel's code."""
    live: LiveModule | None = None
    max_autotune: bool = False
    """Whether to time Inductor with freezing and max-autotune as well."""
    start_from: GivenKernel | None = Field(default=None, repr=False)
    """If no DSL is named, this kernel's is used. A prepared problem no longer carries it."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"source": given} if isinstance(given, str) else given

    @property
    def digest(self) -> str:
        """Identifies the problem's text, together with that of the files that it imports."""
        return sha256(json.dumps([self.source, self.files], sort_keys=True) if self.files else self.source)


class Absent(Contract):
    """Hardware that a kernel is written for, and that the machine lacks."""

    device: str
    target: str
    name: str
    has_stand_in: bool = True
    """Whether an emulator here can compile the DSL for it."""


class Machine(Contract):
    device: str
    name: str
    target: str
    """The instruction set: avx2, neon, sm_90 and so on."""
    threads: int
    toolchain: dict[str, str]
    cache_bytes: dict[str, int] = {}
    """The size of one cache at each level, where the system reports it."""
    cache_cpus: dict[str, int] = {}
    """How many logical CPUs share one cache at each level."""
    unit: str = ""
    """Which of several accelerators it is."""
    emulates: Absent | None = None

    @property
    def kind(self) -> str:
        """Identifies the machines whose times can be compared with this one's."""
        return sha256(f"{self.name} {self.target} {self.threads if self.device == 'cpu' else ''}")[:8]

    @property
    def aim(self) -> "Machine | Absent":
        """Returns the hardware that the kernel is for, which may be emulated."""
        return self.emulates or self


class Prepared(Contract):
    """A problem that is known to load and run here, with every option written into its source."""

    problem: Problem
    machine: Machine
    sizes: dict[str, str] = {}
    """What `--set` and `--fit` changed."""
    input_shapes: tuple[str, ...] = ()
    strided_outputs: tuple[str, ...] = ()
    """The layout of each output that is not contiguous, which a kernel must match."""
    notes: tuple[str, ...] = ()
    serves: tuple[str, ...] = ()
    """The other sizes that a kernel must serve: the hints, and the shapes of each listed case."""

    @property
    def dsl(self) -> str:
        assert self.problem.dsl, "preparing a problem settles its DSL"
        return self.problem.dsl


class Inspection(Contract):
    prepared: Prepared
    graph: Graph
    partition: Partition
    reference: str
    """The problem in the form of a kernel file, which is handed over when no kernel beats it."""
    obstacle: str | None = None
    """Why the generator has nothing to work with. If export failed, the graph has inputs and no operators."""
    given_code: str = ""
    """The user's kernel as an LLM is shown it, without any helpers and guards that Fusewright had added."""
    imported_code: str = ""
    """The definitions that the problem uses from its own files, as an LLM is shown them."""


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
