"""Counts the bytes and FLOPs of a layer's call, and gets its roofline bound from them."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fusewright.model.calls import Use
from fusewright.model.layers.parts import Part
from fusewright.model.layers.tracing import isolated
from gpu_runner.measure.roofline import DevicePeaks, attention_formulas

CALL_MS = 0.01
"""Every call takes at least this long, for its guards and its launch."""
PROBE_S = 0.1
"""A rate is measured for this long, since one that other work has lowered would make every layer look optimal."""
LARGEST_BLOCK_BYTES = 512 << 20
_LOOKUPS = ("aten.embedding.", "aten.index.", "aten.index_select.")


class LayerBounds:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._peaks = DevicePeaks(device, self._best_ms, matmul_tries=4)
        self._bytes_per_ms = functools.cache(self._bandwidth)
        self._known: dict[tuple[str, str], float] = {}

    def of(self, part: Part, use: Use) -> float:
        """Returns the roofline bound of one call, in ms."""
        if (key := (part.source, repr(use.shapes))) not in self._known:
            self._known[key] = CALL_MS + self._bound_ms(part, use)
        return self._known[key]

    def _bound_ms(self, part: Part, use: Use) -> float:
        with isolated(use.layer):
            tensors = part.bound.takes(use.layer, *use.arguments())
            with FlopCounterMode(display=False, custom_mapping=self._formulas()) as counter:
                outputs = part.run(tensors)
        given = tensors[: len(part.problem.given)]
        passing = sum(t.nbytes for t in (*given, *outputs))
        weights = sum(
            min(weight.nbytes, passing)
            if all(str(u.target).startswith(_LOOKUPS) for u in node.users)
            else weight.nbytes
            for node, (_, weight) in part.problem.trace.weights.items()
        )
        # Between two calls of a layer, all the other weights pass through the cache.
        moving_ms = self._moving_ms(passing, passing) + self._moving_ms(weights, self.weight_bytes)
        return self._peaks.bound_ms(moving_ms, counter.get_total_flops(), [*outputs, *tensors])

    def _formulas(self) -> dict[Any, Callable[..., int]]:
        def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
            return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))

        def convolution(x: Any, weight: Any, _: Any, stride: Any, *rest: Any, out_shape: Any, **__: Any) -> int:
            positions = (x if rest[2] else out_shape)[2:]  # A transposed one multiplies at each place of its input.
            has_winograd = self.device.type == "cpu" and len(weight) > 3 and weight[-2] > 1 and max(stride) == 1
            return int(x[0] * math.prod(positions) * math.prod(weight) * (1 if has_winograd else 2))

        aten = torch.ops.aten
        on_the_cpu = aten._scaled_dot_product_flash_attention_for_cpu
        return {**attention_formulas(), on_the_cpu: attention, aten.convolution: convolution}

    def _moving_ms(self, size_bytes: int, working_set_bytes: int) -> float:
        block_bytes = min(1 << max(working_set_bytes.bit_length(), 20), LARGEST_BLOCK_BYTES)
        return size_bytes / self._bytes_per_ms(block_bytes) if size_bytes else 0

    def _bandwidth(self, size_bytes: int) -> float:
        block = torch.ones(size_bytes // 4, dtype=torch.float32, device=self.device)
        rows, across = block.view(-1, 1024), block[:1024].clone()
        return size_bytes / self._peaks.moving_ms(block, lambda: rows @ across)

    def _best_ms(self, call: Callable[[], Any]) -> float:
        times, until = list[float](), time.perf_counter() + PROBE_S
        while len(times) < 7 or time.perf_counter() < until:
            started = time.perf_counter()
            call()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(1000 * (time.perf_counter() - started))
        return min(times)
