"""Stand-ins for absent hardware. Each compiles a DSL's launches for the target, or runs them on the CPU."""

import importlib

from gpu_runner.targets import TARGETS
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.emulation.devices import pretend


def emulator(dsl: str, target: str, compiling: bool, processors: int | None = None) -> Hardware:
    """For the rest of this process's life."""
    hardware = Hardware(TARGETS[target], processors)
    module = importlib.import_module(f"gpu_runner.toolchains.{dsl.replace('-', '_')}.emulator")
    (module.compile_launches if compiling else module.emulate_launches)(hardware)
    pretend(hardware)
    return hardware
