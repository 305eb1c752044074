"""The roofline bound: the least time that some work could take, from this device's measured bandwidth and FLOP rate."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from gpu_runner.measure.bursts import Bursts
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.cases import distinct_elements
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of
from gpu_runner.problem.operators import kind_of

_CPU_GEMM_SIDE, _GEMM_SIDE = 512, 4096
Timer = Callable[[Callable[[], Any]], float]


class DevicePeaks:
    """Measures how fast a device moves bytes and multiplies matrices. `best_ms` gives the least time of a call."""

    def __init__(self, device: str | torch.device, best_ms: Timer, matmul_tries: int = 1) -> None:
        self.device, self._best_ms = torch.device(device), best_ms
        self.operations_per_ms = functools.cache(lambda dtype: max(map(self._matmul_rate, [dtype] * matmul_tries)))

    def bound_ms(self, moving_ms: float, flops: int, tensors: Sequence[Tensor]) -> float:
        """Returns the longer of the time to move the operands and the time to do the matmuls."""
        return max(moving_ms, flops / self.operations_per_ms(float_type(tensors))) if flops else moving_ms

    def moving_ms(self, block: Tensor, *other_ways: Callable[[], Any]) -> float:
        """Returns the least time in which every byte of `block` can be read or written once."""
        source, target = block.view(2, -1)
        ways: list[Callable[[], Any]] = [block.sum, lambda: target.copy_(source), *other_ways]
        return min(map(self._best_ms, ways))

    def _matmul_rate(self, dtype: torch.dtype) -> float:
        """A CPU is measured in float32: PyTorch's half precision may be slow there, and a good kernel converts."""
        on_cpu = self.device.type == "cpu"
        side = _CPU_GEMM_SIDE if on_cpu else _GEMM_SIDE
        matrix = torch.ones(side, side, dtype=torch.float32 if on_cpu else dtype, device=self.device)
        time_ms = self._best_ms(lambda: matrix @ matrix)
        if on_cpu and torch.backends.mkldnn.is_available():
            blocked = matrix.to_mkldnn()  # MKL, which `@` calls, leaves half of an AMD processor's AVX-512 idle.
            time_ms = min(time_ms, self._best_ms(lambda: torch.nn.functional.linear(blocked, blocked)))
        return 2 * side**3 / time_ms


def attention_formulas() -> dict[Any, Callable[..., int]]:
    """Counts the FLOPs of a GPU's attention. PyTorch's own formula ignores a causal mask, and in torch 2.11 it raises
    on grouped heads."""

    def formula(causal_at: int) -> Callable[..., int]:
        def flops(query: Any, key: Any, value: Any, *rest: Any, is_causal: bool = False, **_: Any) -> int:
            queries, keys = query[-2], key[-2]
            scores = queries * keys
            if is_causal or any(rest[causal_at : causal_at + 1]):
                side = min(queries, keys)
                scores = side * (side + 1) // 2 + (queries - side) * keys
            return int(2 * math.prod(query[:-2]) * scores * (query[-1] + value[-1]))

        return flops

    def backward(causal_at: int) -> Callable[..., int]:
        """Each of the two matmuls has two gradients. Recomputing the scores is a kernel's own choice."""
        return lambda _, *rest, **options: 2 * formula(causal_at)(*rest, **options)

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention: formula(1),
        aten._scaled_dot_product_efficient_attention: formula(3),
        aten._scaled_dot_product_cudnn_attention: formula(3),
        aten._scaled_dot_product_flash_attention_backward: backward(7),
        aten._scaled_dot_product_efficient_attention_backward: backward(7),
        aten._scaled_dot_product_cudnn_attention_backward: backward(10),
    }


def float_type(tensors: Sequence[Tensor]) -> torch.dtype:
    """Returns the type in which to measure the rate of matmuls. `@` takes no FP8, so bfloat16 stands in for that."""
    found = next((t.dtype for t in tensors if t.is_floating_point()), torch.float32)
    return found if found.itemsize > 1 else torch.bfloat16


def limits(model: Any, bursts: Bursts) -> tuple[float, dict[str, float] | None]:
    """Returns a problem's roofline bound in ms, and the fields of its `Roofline`."""
    inputs = bursts.feed.inputs
    peaks = DevicePeaks(bursts.device, lambda call: min(bursts.clock.time_ms(call)[1] for _ in range(5)))
    with _Operations() as counted:
        returned = model(*inputs)
    read, written = tensors_in([inputs, list(model.parameters())]), tensors_in(returned)
    block = torch.zeros(max(_bytes(read + written) // 8, 1), 2, device=bursts.device)
    moving_ms = peaks.moving_ms(block)
    if isinstance(model, Adapter):  # Its operations cannot be counted.
        return moving_ms, None
    return peaks.bound_ms(moving_ms, counted.flops, read + written), {
        "bytes_moved": block.nbytes,
        "operations": counted.flops + counted.others,
        "operations_per_s": 1000 * peaks.operations_per_ms(float_type(read + written)),
        "bytes_per_s": 1000 * block.nbytes / _streaming_ms(bursts, read, block.view(-1)[: _bytes(written) // 4]),
    }


def _bytes(tensors: list[Tensor]) -> int:
    return sum(distinct_elements(t).nbytes for t in tensors)


def _streaming_ms(bursts: Bursts, read: list[Tensor], written: Tensor) -> float:
    """Returns the time to read the operands and write a result's worth, with the caches as a timed call finds them."""
    copies, sums = [], []
    for tensor in filter(Tensor.numel, read):
        raw = memory_of(tensor).resolve_conj().resolve_neg().view(torch.uint8)[: distinct_elements(tensor).nbytes]
        words = raw[-raw.storage_offset() % 4 :]
        words = words[: len(words) // 4 * 4].view(torch.int32)
        copied = min(len(words), len(written))
        if copied:
            copies.append((written[:copied].view(torch.int32), words[:copied]))
        if copied < len(words):
            sums.append(words[copied:])
        written = written[copied:]

    def stream() -> None:
        for target, source in copies:
            target.copy_(source)
        for words in sums:
            words.amax()
        if len(written):
            written.zero_()

    times = []
    for seed in range(9):
        bursts.feed.fill(seed)
        times.append(bursts.clock.time_ms(stream)[1])
    return statistics.median(times[2:])


def _convolution_gradients(upstream: Any, image: Any, filters: Any, *rest: Any, **_: Any) -> int:
    """Each gradient takes as many FLOPs as the convolution. PyTorch's own formula ignores groups in the filter's."""
    transposed, wanted = rest[4], rest[7]
    return int(2 * math.prod(image if transposed else upstream) * math.prod(filters[1:]) * sum(wanted[:2]))


class _Operations(TorchDispatchMode):
    """Counts the FLOPs of matmuls, and an operation for each element that any other arithmetic handles.

    It takes only the formulas from `FlopCounterMode`, whose hooks on modules make `torch.autograd.grad` raise.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        own = attention_formulas() | {torch.ops.aten.convolution_backward: _convolution_gradients}
        self._formulas = FlopCounterMode(display=False, custom_mapping=own).flop_registry
        self.flops = self.others = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := self._formulas.get(func.overloadpacket):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif kind_of(func.name()) == "compute":
            self.others += max((tensor.numel() for tensor in tensors_in([args, result])), default=0)
        return result
