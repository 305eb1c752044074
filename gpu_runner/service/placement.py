"""Settles where a problem is worked on: its DSL, the Python that has its toolchain, and the hardware or its absence."""

from typing import Any

from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Machine
from agent_runtime.errors import InputError, UndecidedError
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.sandbox.processes import ChildError, Sandbox
from gpu_runner.targets import TARGETS
from gpu_runner.toolchains import DSLS
from gpu_runner.toolchains.base import Dsl

OPENING_LIMIT_S = 180


def toolchain_of(name: str, native: bool) -> dict[str, str]:
    return FRAMEWORKS[name].toolchain() if name in FRAMEWORKS else DSLS[name].toolchain(native)


def named_dsl(name: str) -> Dsl:
    plain = name.strip().lower().replace("_", "-")
    if not (dsl := DSLS.get({"c++": "cpp", "cuda-c": "cuda", "ascend-c": "ascendc"}.get(plain, plain))):
        raise InputError(f"unknown DSL {name!r}; choose from {', '.join(DSLS)}")
    return dsl


def recognised(source: str, stated: str) -> Dsl | None:
    """Returns a kernel's DSL, if that is not the one stated. DSLs that look alike are told apart by device."""
    if DSLS[stated].recognises(source):
        return None
    found = [dsl for dsl in DSLS.values() if dsl.recognises(source)]
    return next((dsl for dsl in reversed(found) if f"torch_{dsl.device}" in source), next(iter(found), None))


class Toolchains:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._machines: dict[tuple[str, str | None, str], Machine] = {}
        self._devices: dict[str | None, list[str]] = {}

    def sandbox(self, dsl: str, framework: str = "torch") -> Sandbox:
        settings = self._sandbox.settings
        return self._sandbox.under(settings.interpreter(framework if framework in FRAMEWORKS else dsl))

    def dsl(self, wanted: str | None, target: str | None, framework: str) -> str:
        """Chooses the DSL. The default is the first for the target, or else for the best device present."""
        device = TARGETS[target].device if target in TARGETS else "cpu" if framework in FRAMEWORKS else None
        if not (wanted or device):
            best = self._present(self._sandbox)[0]
            is_elsewhere = target and best != "cpu" and target not in (best, self._facts(self._sandbox, best).target)
            device = "cpu" if is_elsewhere else best
        dsl = named_dsl(wanted) if wanted else next(d for d in DSLS.values() if d.device == device)
        if framework in FRAMEWORKS and dsl.device != "cpu":
            raise InputError(f"a problem in {FRAMEWORK_LABELS[framework]} gets kernels for the CPU, not {dsl.name}")
        return dsl.name

    def machine(self, dsl: str, target: str | None = None, framework: str = "torch", fresh: bool = False) -> Machine:
        """Describes the machine. Raises `UndecidedError` if the DSL can be neither run nor emulated here."""
        if fresh or (dsl, target, framework) not in self._machines:
            self._machines[dsl, target, framework] = self._find(DSLS[dsl], target, framework)
        return self._machines[dsl, target, framework]

    def _find(self, dsl: Dsl, target: str | None, framework: str) -> Machine:
        sandbox = self.sandbox(dsl.name, framework)
        machine = self._facts(sandbox, dsl.device) if dsl.device in self._present(sandbox) else None
        if not (machine and target in (None, machine.device, machine.target)):
            if not dsl.targets or target not in (None, *dsl.targets):
                present = f"measured on the hardware present, which is {machine.target}" if machine else ""
                absent = f"compiled for {', '.join(dsl.targets)} without the hardware" if dsl.targets else ""
                ways = ", or ".join(filter(None, (present, absent)))
                raise UndecidedError(f"cannot be decided: {dsl.name} kernels are {ways}, not {target}")
            absent_one = TARGETS[target or dsl.targets[0]].absent(has_emulator=dsl.emulator)
            machine = self._facts(sandbox, "cpu").model_copy(update={"emulates": absent_one})
        tools = dict(machine.toolchain)
        for name in (dsl.name, framework) if framework in FRAMEWORKS else (dsl.name,):
            if sandbox.python:
                tools |= _ask_inspector(sandbox, "toolchain", name, not machine.emulates)
            else:
                tools |= toolchain_of(name, not machine.emulates)
        return machine.model_copy(update={"toolchain": tools})

    def _present(self, sandbox: Sandbox) -> list[str]:
        if sandbox.python not in self._devices:
            self._devices[sandbox.python] = _ask_inspector(sandbox, "devices")
        return self._devices[sandbox.python]

    def _facts(self, sandbox: Sandbox, device: str) -> Machine:
        machine = Machine(**_ask_inspector(sandbox, "machine", device))
        sandbox.units[device] = machine.unit
        return machine


def _ask_inspector(sandbox: Sandbox, method: str, *args: object) -> Any:
    with sandbox.child("inspector", "cpu", OPENING_LIMIT_S) as child:
        try:
            return child.call(method, *args)
        except ChildError as error:
            advice = "if it works outside Fusewright, try FUSEWRIGHT_CONFINE=0"
            raise UndecidedError(f"the device could not be opened: {error}; {advice}") from None
