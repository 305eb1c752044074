"""What goes into a package, whichever layout it is written in."""

from dataclasses import dataclass, field

from agent_runtime.contracts.packing import PackedKernel


@dataclass
class Contents:
    files: dict[str, bytes | str] = field(default_factory=dict)
    """Each file, by its path below the package's folder."""
    kernels: list[PackedKernel] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    """What pip must install besides torch."""
