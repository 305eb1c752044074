"""The parts that every DSL's emulator shares. An emulator compiles launches for absent hardware, or runs them."""

import importlib

from gpu_runner.targets import TARGETS
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.emulation.devices import pretend


def emulator(dsl: str, target: str, compiling: bool, processors: int | None = None) -> Hardware:
    """Installs a DSL's emulator for the rest of this process's life."""
    hardware = Hardware(TARGETS[target], processors)
    module = importlib.import_module(f"gpu_runner.toolchains.{dsl.replace('-', '_')}.emulator")
    (module.compile_launches if compiling else module.emulate_launches)(hardware)
    pretend(hardware)
    return hardware
