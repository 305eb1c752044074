"""What this device could do at best for a problem, measured at the problem's size."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from gpu_runner.measure.bursts import Bursts
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.cases import distinct_elements
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of
from gpu_runner.verify.operators import standing

_CPU_GEMM_SIDE, _GEMM_SIDE = 512, 4096


def limits(model: Any, bursts: Bursts) -> tuple[float, dict[str, float] | None]:
    """The floor, which is the time to touch every operand once or to do the products, and a `Roofline`'s fields."""
    inputs, device = bursts.feed.inputs, bursts.device

    def best_ms(call: Callable[[], Any]) -> float:
        return min(bursts.clock.time_ms(call)[1] for _ in range(5))

    with FlopCounterMode(display=False) as products, _Elementwise() as rest:
        returned = model(*inputs)
    read, written = tensors_in([inputs, list(model.parameters())]), tensors_in(returned)
    block = torch.zeros(max(_bytes(read + written) // 8, 1), 2, device=device)
    source, target = block.view(2, -1)
    moving_ms = min(best_ms(block.sum), best_ms(lambda: target.copy_(source)))
    if isinstance(model, Adapter):  # Its operations cannot be counted.
        return moving_ms, None
    dtype = next((t.dtype for t in read + written if t.is_floating_point()), torch.float32)
    per_ms, flops = operations_per_ms(device, dtype, best_ms), products.get_total_flops()
    streaming_ms = _streaming_ms(bursts, read, block.view(-1)[: _bytes(written) // 4])
    rates = {"bytes_per_s": 1000 * block.nbytes / streaming_ms, "operations_per_s": 1000 * per_ms}
    return max(moving_ms, flops / per_ms), {"bytes_moved": block.nbytes, "operations": flops + rest.count, **rates}


def _bytes(tensors: list[Tensor]) -> int:
    return sum(distinct_elements(t).nbytes for t in tensors)


def _streaming_ms(bursts: Bursts, read: list[Tensor], written: Tensor) -> float:
    """To read the operands and write as much as the result, with the caches as a timed call finds them."""
    copies, sums = [], []
    for tensor in filter(Tensor.numel, read):
        raw = memory_of(tensor).resolve_conj().resolve_neg().view(torch.uint8)[: distinct_elements(tensor).nbytes]
        words = raw[-raw.storage_offset() % 4 :]
        words = words[: len(words) // 4 * 4].view(torch.int32)
        copied = min(len(words), len(written))
        copies += [(written[:copied].view(torch.int32), words[:copied])] * bool(copied)
        sums += [words[copied:]] * (copied < len(words))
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


def operations_per_ms(device: str, dtype: torch.dtype, best_ms: Callable[[Callable[[], Any]], float]) -> float:
    """A CPU without half-precision units multiplies them slowly in PyTorch, and as float32 in a good kernel."""
    side = _CPU_GEMM_SIDE if device == "cpu" else _GEMM_SIDE
    matrix = torch.ones(side, side, dtype=torch.float32 if device == "cpu" else dtype, device=device)
    time_ms = best_ms(lambda: matrix @ matrix)
    if device == "cpu" and torch.backends.mkldnn.is_available():
        blocked = matrix.to_mkldnn()  # MKL, which `@` calls, leaves half of an AMD processor's AVX-512 idle.
        time_ms = min(time_ms, best_ms(lambda: torch.nn.functional.linear(blocked, blocked)))
    return 2 * side**3 / time_ms


class _Elementwise(TorchDispatchMode):
    """Counts an operation for each element that an operator other than a view, a copy or a product handles."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket not in flop_registry and standing([func.name()], ())[0] == "forbidden":
            self.count += max((tensor.numel() for tensor in tensors_in([args, result])), default=0)
        return result
