"""Emulates Triton with no GPU, by its compiler with no driver and by its interpreter. This rests on its private API."""

import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from agent_runtime.contracts.verdict import Resources
from gpu_runner.settings import interpret_triton
from gpu_runner.toolchains.emulation import cubin
from gpu_runner.toolchains.emulation.base import Hardware
from gpu_runner.toolchains.triton.configs import config_label

TENSOR_MEMORY_COLUMNS = 512


def emulate_launches(hardware: Hardware) -> None:
    interpret_triton(True)
    from triton.runtime.interpreter import InterpretedFunction

    from gpu_runner.toolchains.triton import interpreter

    _Driver(hardware).activate()
    interpreter.install(hardware)
    InterpretedFunction.warmup = lambda own, *_, grid, **options: _Warmed(own, options, 32, 1024)


def compile_launches(hardware: Hardware, read: Callable[[Any], dict[str, Any]] | None = None) -> None:
    """Makes each launch compile every config, and run none. `read` gives a compiled kernel's resources."""
    interpret_triton(False)
    _Driver(hardware).activate()
    _Compiling(hardware, read or resources_of).install()


class _Compiling:
    def __init__(self, hardware: Hardware, read: Callable[[Any], dict[str, Any]]) -> None:
        self._hardware, self._read = hardware, read
        self._tuned: list[str] = []
        """The options that differ between the configs of the autotuner that is running."""
        self._trial: str | None = None
        """The config that it is trying."""
        self._fitting: set[str] = set()

    def install(self) -> None:
        import triton
        from triton.runtime import cache
        from triton.runtime.autotuner import Autotuner
        from triton.runtime.jit import JITFunction

        run, tune, bench = JITFunction.run, Autotuner.run, Autotuner._bench
        # The usual key hashes 500 MB of Triton, to protect a cache that here lasts only as long as one job.
        cache.triton_key = lambda: triton.__version__

        def tuning(own: Any, *args: Any, **options: Any) -> Any:
            settings = [config.all_kwargs() for config in own.configs]
            self._tuned = [name for s in settings for name in s if any(o.get(name) != s[name] for o in settings)]
            try:
                return tune(own, *args, **options)
            finally:
                self._tuned = []

        def trying(own: Any, *args: Any, config: Any, **options: Any) -> Any:
            self._trial = config_label(own, config)
            try:
                return bench(own, *args, config=config, **options)
            finally:
                self._trial = None

        def launching(own: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
            compiled = functools.partial(run, own, *args, grid=grid, warmup=True, **options)
            if warmup:
                found = self._read(compiled())
                return _Warmed(own, options, int(found.get("registers") or 32), found.get("shared_bytes") or 0)
            defaults = {p.name: p.default for p in own.params if p.has_default}
            given = defaults | dict(zip(own.arg_names, args, strict=False)) | options
            config = ", ".join(f"{name}={options[name]}" for name in dict.fromkeys(self._tuned) if name in options)
            sizes = tuple(map(int, grid(given) if callable(grid) else grid))
            launch = Resources(kernel=own.fn.__name__, config=config, grid=sizes)
            if self._hardware.grids_only:
                self._hardware.launch(launch)
                return _Warmed(own, options, 32, 0)
            return self._launch(launch, compiled)

        JITFunction.run, Autotuner.run, Autotuner._bench = launching, tuning, trying

    def _launch(self, launch: Resources, compiled: Callable[[], Any]) -> Any:
        from triton.runtime.errors import OutOfResources

        hardware = self._hardware
        try:
            kernel = compiled()
        except Exception as error:  # The autotuner skips a config for some errors, and any other ends the call.
            why = " ".join(str(getattr(error, "error_message", None) or type(error).__name__).split())[:200]
            hardware.remarks[f"Triton skips {launch.label}, which does not compile: {why}"] = None
            raise
        launch = Resources.model_validate(launch.model_dump() | self._read(kernel))
        excess = self._excess(launch, kernel.metadata)
        if excess and self._trial:
            hardware.remarks[f"Triton skips a config that does not fit: {excess}"] = None
            if self._trial not in self._fitting:
                hardware.skipped[self._trial] = excess
            raise OutOfResources(0, 0, excess)
        if excess:
            raise RuntimeError(f"no config that the autotuner kept fits: {excess}" if self._tuned else excess)
        if self._trial:  # It may fit with some arguments and not with others.
            self._fitting.add(self._trial)
            hardware.skipped.pop(self._trial, None)
        hardware.launch(launch)
        if size_bytes := getattr(kernel.metadata, "global_scratch_size", 0) * launch.blocks:
            from triton.runtime import _allocation

            # A descriptor that is made on the device needs memory from `triton.set_allocator`.
            _allocation._allocator.get()(size_bytes, kernel.metadata.global_scratch_align, 0)
        return kernel

    def _excess(self, launch: Resources, metadata: Any) -> str | None:
        """Returns why Triton would refuse to load the kernel. A grid that is too large is an error of another kind."""
        target = self._hardware.target
        if (columns := getattr(metadata, "tmem_size", None) or 0) > TENSOR_MEMORY_COLUMNS:
            limit = f"{target.name} allows {TENSOR_MEMORY_COLUMNS}"
            return f"{launch.label} needs {columns:,} columns of tensor memory, and {limit}"
        return next(target.excesses(launch.model_copy(update={"grid": ()})), None)


def resources_of(kernel: Any) -> dict[str, Any]:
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
        Autotuner.do_bench = property(lambda _: _untimed, lambda *_: None)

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


def _untimed(launch: Callable[[], None], quantiles: Sequence[float] | None = None, **_: Any) -> float | list[float]:
    """Runs a config once, and gives the autotuner a made-up time."""
    launch()
    return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0
