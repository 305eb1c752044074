"""Emulates `triton.autotune`. Triton's own autotuner prunes, keys and calls the hooks, and this makes up the times.

Any config may win on a GPU, so successive calls with one key use them in turn.
"""

import math
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner

from gpu_runner.toolchains.triton.configs import config_label, spoiled_by_tuning
from gpu_runner.toolchains.triton.interpreter.launch import Launcher
from gpu_runner.toolchains.triton.interpreter.memory import Buffer


class _Rota(dict[Any, Any]):
    """An autotuner's cache of the best config for each key, with what it takes to change the winner."""

    def __init__(self) -> None:
        self.key: Any = None
        self.configs: dict[Any, list[Any]] = {}
        """The configs that each key may use."""
        self.turns: Counter[Any] = Counter()
        self.tried: dict[str, bool] = {}
        """Whether each set of arguments that a config gives the kernel passed its static assertions."""
        self.updates = False
        """Whether a launch has built on what an argument held."""
        self.is_spoiled = False
        """Whether tuning has been seen to change the result."""

    def __contains__(self, key: Any) -> bool:
        self.key = key
        return super().__contains__(key)


class Tuning:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._hardware = launcher, launcher.hardware
        self._left: dict[int, tuple[int, bool]] = {}
        """For each buffer that this call's last launch changed: its checksum, and whether the call found it zero."""
        self._trials = 0

    def install(self) -> None:
        run, bench = Autotuner.run, Autotuner._bench
        Autotuner.run = lambda own, *args, **kwargs: self._run(own, lambda: run(own, *args, **kwargs))
        Autotuner._bench = lambda own, *args, config, **meta: self._bench(
            own, config, lambda: bench(own, *args, config=config, **meta)
        )

    def _run(self, tuner: Any, run: Callable[[], Any]) -> Any:
        if not isinstance(tuner.cache, _Rota):
            tuner.cache = _Rota()
        rota, self._left, self._trials = tuner.cache, {}, 0
        self._launcher.observe = lambda buffers: self._observe(tuner, buffers)
        try:
            result = run()
        except CompileTimeAssertionFailure:  # Tuning would have met this with these arguments, and skipped the config.
            if len(configs := rota.configs.get(rota.key, [])) < 2:
                raise
            self._launcher.builder.memory.undo_launch()
            configs.remove(tuner.best_config)
            rota[rota.key] = configs[rota.turns[rota.key] % len(configs)]
            return self._run(tuner, run)
        finally:
            self._launcher.observe = None
        if configs := rota.configs.get(rota.key):
            rota.turns[rota.key] += 1
            rota[rota.key] = configs[rota.turns[rota.key] % len(configs)]
            if rota.is_spoiled:  # Any call may be a process's first, so every set of inputs must meet the tuning.
                del rota[rota.key], rota.configs[rota.key]
        return result

    def _bench(self, tuner: Any, config: Any, bench: Callable[[], list[float]]) -> list[float]:
        """A config's trial runs once in the kernel's life, since what it leaves in an output would hide what the next
        does not write. A kernel that updates an argument has a trial in every tuning, which its hooks must undo."""
        rota = tuner.cache
        if config_label(tuner, config) in self._hardware.skipped:
            return [math.inf] * 3
        # Options such as num_warps change nothing here, unless the kernel takes them as arguments.
        arguments = repr([item for item in config.all_kwargs().items() if item[0] in tuner.arg_names])
        if not rota.tried.get(arguments) or (rota.updates and not self._trials):
            rota.tried[arguments] = math.isfinite(bench()[0])
            self._trials += rota.tried[arguments]
        if not rota.tried[arguments]:
            return [math.inf] * 3
        configs = rota.configs.setdefault(rota.key, [])
        configs.append(config)
        return [float(len(configs) - 1 != rota.turns[rota.key] % len(tuner.configs))] * 3

    def _observe(self, tuner: Any, buffers: list[Buffer]) -> None:
        """Notices a launch that builds on what a trial has left."""
        for buffer in buffers:
            if buffer.original is None or not buffer.history:
                continue
            is_updated = buffer.is_added_to or buffer.history.is_overwritten
            tuner.cache.updates |= is_updated
            before, after = zlib.crc32(buffer.original.data), zlib.crc32(buffer.current.data)
            left, was_zero = self._left.pop(buffer.start, (None, not buffer.original.any()))
            if before != after:
                self._left[buffer.start] = after, was_zero
                if is_updated and before == left:
                    tuner.cache.is_spoiled = True
                    self._hardware.causes[_advice(tuner.base_fn.__name__, buffer, was_zero)] = None


def _advice(kernel: str, buffer: Buffer, was_zero: bool) -> str:
    deed = f"adds to {buffer.name} with atomics" if buffer.is_added_to else f"updates {buffer.name} in place"
    cure = "reset_to_zero" if buffer.is_added_to and was_zero else "restore_value"
    return spoiled_by_tuning(kernel, deed, f"{cure}=[{buffer.name!r}]")
