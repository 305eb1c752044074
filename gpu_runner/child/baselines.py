"""The child that runs the framework's side of a timing. Like the kernel's, it has done little else."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from agent_runtime.contracts.problem import Problem
from gpu_runner.child.adapter import Adapter
from gpu_runner.child.bursts import Bursts
from gpu_runner.child.cases import copied, distinct_elements
from gpu_runner.child.loading import load_problem, tensors_in
from gpu_runner.child.precision import set_tf32
from gpu_runner.frameworks import FRAMEWORKS
from gpu_runner.operators import standing
from gpu_runner.settings import redirect_inductor_headers

_CPU_GEMM_SIDE, _GEMM_SIDE = 384, 4096


def compiler_of(problem: Problem) -> str | None:
    """The name of the second baseline."""
    return FRAMEWORKS[problem.framework].compiler if problem.framework in FRAMEWORKS else "torch.compile"


def warm_up() -> None:
    """What every first torch.compile would repeat. None of it runs an operator, so the zygote can do it."""
    import torch._inductor.compile_fx
    import torch.utils.cpp_extension
    from torch._inductor import codecache

    codecache.torch_key()
    with contextlib.suppress(KeyError, ImportError, RuntimeError):
        vars(codecache)["triton_key"]()
    # Inductor would otherwise spend seconds proving, in fresh interpreters, what the processor reports.
    torch._inductor.config.cpp.vec_isa_ok = True


class Baselines:
    bursts: Bursts

    def __init__(self, device: str, folder: str) -> None:
        self.device, self.folder = device, folder
        self.models: dict[str, Any] = {}

    def load(self, given: str) -> None:
        self.loaded = load_problem(Problem.model_validate_json(given), self.device, self.folder)
        self.models["eager"] = self.loaded.model()
        set_tf32(self.loaded.problem.tf32)

    def compile(self) -> None:
        if not (name := compiler_of(self.loaded.problem)):
            return
        compiled: Any
        if isinstance(eager := self.models["eager"], Adapter):
            compiled = copy.copy(eager)
            compiled.compute = eager.framework.compiled(eager.model)
        else:
            warm_up()
            redirect_inductor_headers()
            compiled = torch.compile(eager, dynamic=False)
        compiled(*tree_map_only(Tensor, copied, self.loaded.inputs(0)))
        self.models[name] = compiled

    def get_set(
        self, inputs: list[Any], state: dict[str, Tensor], updated: list[str], ripple: float, probe: str
    ) -> None:
        self.models["eager"].load_state_dict(state)
        self.bursts = Bursts(
            self.device, inputs, ripple, {name: state[name] for name in updated if name in state}, probe
        )

    def burst(self, name: str, seeds: list[int]) -> dict[str, Any]:
        return self.bursts.run(self.models[name], seeds)

    def peak_bytes(self, name: str, seed: int) -> int | None:
        return self.bursts.peak_bytes(self.models[name], seed)

    def limits(self) -> tuple[float, dict[str, float] | None]:
        """The floor, which is the time to touch every operand once or to do the products, and a `Roofline`'s fields."""
        model, inputs = self.models["eager"], self.bursts.feed.inputs
        with FlopCounterMode(display=False) as products, _Elementwise() as rest:
            returned = model(*inputs)
        operands = tensors_in([inputs, returned, list(model.parameters())])
        block = torch.zeros(max(sum(distinct_elements(t).nbytes for t in operands) // 8, 1), 2, device=self.device)
        source, target = block.view(2, -1)
        moving_ms = min(self._best_ms(block.sum), self._best_ms(lambda: target.copy_(source)))
        if isinstance(model, Adapter):  # Its operations cannot be counted.
            return moving_ms, None
        side = _CPU_GEMM_SIDE if self.device == "cpu" else _GEMM_SIDE
        dtype = next((t.dtype for t in operands if t.is_floating_point()), torch.float32)
        # A CPU without half-precision units multiplies them slowly in PyTorch, and as float32 in a good kernel.
        matrix = torch.ones(side, side, dtype=None if self.device == "cpu" else dtype, device=self.device)
        per_ms, flops = 2 * side**3 / self._best_ms(lambda: matrix @ matrix), products.get_total_flops()
        rates = {"bytes_per_s": 1000 * block.nbytes / moving_ms, "operations_per_s": 1000 * per_ms}
        return max(moving_ms, flops / per_ms), {"bytes_moved": block.nbytes, "operations": flops + rest.count, **rates}

    def _best_ms(self, call: Any) -> float:
        return min(self.bursts.clock.time_ms(call)[1] for _ in range(5))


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
