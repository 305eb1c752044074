"""The emulated device, which records a kernel's launches and what could not be checked in them."""

from typing import Any, NoReturn

from agent_runtime.contracts.verdict import Resources
from gpu_runner.targets import Target

CUT_CONFIG = "on fewer blocks"


class Hardware:
    def __init__(self, target: Target, processors: int | None = None) -> None:
        self.target, self._processors = target, processors or target.processors
        self._was_counted = False
        self.blind_spots: dict[str, None] = {}
        """What could not be checked in this kernel, for its verdict."""
        self.causes: dict[str, None] = {}
        """What the kernel was seen to do that may explain a wrong value."""
        self.skipped: dict[str, str] = {}
        """The autotune configs that do not fit, and why. Compiling finds them, and emulation leaves them out."""
        self.remarks: dict[str, None] = {}
        """The compile gate's notes."""
        self.grids_only = False
        """Whether a launch may be recorded without being compiled."""
        self.cut: str | None = None
        """A kernel to run on fewer blocks than it asks for, which only CUDA's emulator does."""
        self.launches = 0
        self._seen: dict[Resources, None] = {}
        self._beyond: str | None = None

    @property
    def backwards(self) -> bool:
        """A GPU promises no order, so every other launch runs its blocks backwards."""
        return bool(self.launches % 2)

    @property
    def processors(self) -> int:
        self._was_counted = True
        return self._processors

    def launch(self, resources: Resources) -> None:
        """Records a launch, and refuses it if the real driver would."""
        self.launches += 1
        self._seen[resources] = None
        if excess := next(self.target.excesses(resources), None):
            raise RuntimeError(excess)

    def give_up(self, reason: str) -> NoReturn:
        """Ends the emulation without blaming the kernel, which may be right but cannot be checked here."""
        self._beyond = reason
        raise NotImplementedError(reason)

    def report(self) -> dict[str, Any]:
        return {
            "launches": [launch.model_dump() for launch in self._seen],
            "beyond": self._beyond,
            "blind_spots": list(self.blind_spots),
            "causes": list(self.causes),
            "counts_processors": self._was_counted,
        }
