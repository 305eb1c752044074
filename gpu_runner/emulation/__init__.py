"""Stand-ins for absent hardware. Each compiles a DSL's launches for the target, or runs them on the CPU."""

import importlib

from gpu_runner.dsls import DSLS
from gpu_runner.emulation.base import Hardware
from gpu_runner.emulation.devices import pretend
from gpu_runner.targets import TARGETS


def stand_in(dsl: str, target: str, compiling: bool, processors: int | None = None) -> Hardware:
    """For the rest of this process's life."""
    hardware = Hardware(TARGETS[target], processors)
    module = importlib.import_module(f"{__name__}.{DSLS[dsl].stand_in}")
    (module.compile_launches if compiling else module.emulate_launches)(hardware)
    pretend(hardware)
    return hardware
