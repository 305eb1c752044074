"""Emulates Triton with no GPU, by its compiler with no driver and by its interpreter. This rests on its private API."""

import re
import types
from collections.abc import Callable
from typing import Any

import torch

from agent_runtime.contracts.verdict import Resources
from gpu_runner.settings import interpret_triton
from gpu_runner.toolchains.emulation import cubin
from gpu_runner.toolchains.emulation.base import Hardware


def emulate_launches(hardware: Hardware) -> None:
    interpret_triton(True)
    from triton.runtime import interpreter

    from gpu_runner.toolchains.triton import memory, repairs, speed

    _Driver(hardware).activate()
    repairs.apply(interpreter, has_tf32=hardware.target.device == "cuda", default_tf32=bool(hardware.target.capability))
    speed.apply(interpreter)
    memory.Monitor(hardware).install(interpreter)
    launch = interpreter.GridExecutor.__call__

    def launched(own: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs a launch. The compiler has accepted the code, so a Python error is the interpreter's failing."""
        try:
            return launch(own, *args, **kwargs)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, AttributeError | TypeError | ValueError | NotImplementedError):
                hardware.give_up(f"Triton's interpreter cannot run {own.fn.__name__}: {cause}")
            raise cause.with_traceback(error.__traceback__) from None

    def warmed(own: Any, *args: Any, grid: Any, **options: Any) -> _Warmed:
        return _Warmed(own, options, registers=32, shared_bytes=1024)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.warmup = launched, warmed


def compile_launches(hardware: Hardware, read: Callable[[Any], dict[str, Any]] | None = None) -> None:
    """Makes each launch compile every config, and run none. `read` gives a compiled kernel's resources."""
    interpret_triton(False)
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    _Driver(hardware).activate()
    run, tune = JITFunction.run, Autotuner.run
    tuned: list[str] = []

    def compiled(own: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        kernel = run(own, *args, grid=grid, warmup=True, **options)
        found = (read or _resources)(kernel)
        if warmup:
            return _Warmed(own, options, int(found.get("registers") or 32), found.get("shared_bytes") or 0)
        defaults = {p.name: p.default for p in own.params if p.has_default}
        given = defaults | dict(zip(own.arg_names, args, strict=False)) | options
        config = ", ".join(f"{name}={options[name]}" for name in dict.fromkeys(tuned) if name in options)
        sizes = tuple(map(int, grid(given) if callable(grid) else grid))
        hardware.launch(Resources(kernel=own.fn.__name__, config=config, grid=sizes, **found))
        return kernel

    def tuning(own: Any, *args: Any, **options: Any) -> Any:
        settings = [config.all_kwargs() for config in own.configs]
        tuned[:] = [name for s in settings for name in s if any(other.get(name) != s[name] for other in settings)]
        try:
            return tune(own, *args, **options)
        finally:
            tuned.clear()

    JITFunction.run, Autotuner.run = compiled, tuning


def _resources(kernel: Any) -> dict[str, Any]:
    metadata = kernel.metadata
    found = {"threads": metadata.num_warps * metadata.target.warp_size, "shared_bytes": metadata.shared}
    if "cubin" in kernel.asm:
        usage = cubin.usage(kernel.asm["cubin"], metadata.name)
        return found | {"registers": usage.registers, "spilled_bytes": usage.spilled_bytes}
    notes = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", kernel.asm["amdgcn"]))
    return found | {"registers": notes["vgpr_count"], "spilled_bytes": notes["private_segment_fixed_size"]}


class _Warmed:
    """The result of `warmup`, which a kernel may size its grid by and then launch."""

    def __init__(self, function: Any, options: dict[str, Any], registers: int, shared_bytes: int) -> None:
        self._function, self._options = function, options
        self.n_regs, self.n_spills, self.metadata = registers, 0, types.SimpleNamespace(shared=shared_bytes)

    def _init_handles(self) -> None:
        """There is no device to load it on."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            given = self._function.arg_names[: len(args)]
            self._function[grid](*args, **{name: v for name, v in self._options.items() if name not in given})

        return launch


class _Driver:
    """A Triton driver that has a target and no device."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.target, self.utils = hardware, hardware.target, self

    def activate(self) -> None:
        from triton.runtime import driver
        from triton.runtime.autotuner import Autotuner

        driver.set_active(self)
        Autotuner.do_bench = property(lambda own: vars(own).get("emulated_bench", _untimed), lambda *_: None)

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        if self.target.device == "npu":
            return GPUTarget("npu", "Ascend910B3", 0)
        if self.target.capability:
            return GPUTarget("cuda", int(self.target.name[3:]), self.target.warp)
        return GPUTarget("hip", self.target.name, self.target.warp)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return torch.device("cpu")

    def get_benchmarker(self) -> Any:
        return _untimed

    def get_device_properties(self, device: object) -> dict[str, int]:
        counts = dict.fromkeys(("multiprocessor_count", "num_vectorcore"), self.hardware.processors)
        counts["num_aicore"] = max(self.hardware.processors // 2, 1)
        limits = {"max_shared_mem": self.target.shared_bytes, "max_num_regs": 65536, "warpSize": self.target.warp}
        return counts | limits


def _untimed(launch: Callable[[], None], **_: Any) -> list[float]:
    """Runs a config once, and gives the autotuner a made-up time."""
    launch()
    return [1.0, 1.0, 1.0]
