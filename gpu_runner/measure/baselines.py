"""The child that runs the baselines of a benchmark. Like the kernel's child, it has done little else before."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.verdict import FROZEN_COMPILE, MAX_AUTOTUNE
from gpu_runner.measure.bursts import Bursts
from gpu_runner.measure.roofline import limits
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.problem.cases import copied_all
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.loading import load_problem
from gpu_runner.settings import redirect_inductor_headers


def compiler_of(problem: Problem) -> str | None:
    """Returns the name of the compiled baseline, or None if the framework has no compiler."""
    if problem.framework in FRAMEWORKS:
        return FRAMEWORKS[problem.framework].compiler
    return FROZEN_COMPILE if problem.freeze and not problem.backward else "torch.compile"


def warm_up() -> None:
    """Does the set-up that every first torch.compile repeats. It runs no operator, so the zygote can do it."""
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
        self._may_launch = False
        self._headers: str | None = None

    def build_headers(self) -> None:
        """Precompiles Inductor's header into this child's cache, by compiling a function of our own."""
        warm_up()
        redirect_inductor_headers()
        torch.compile(lambda x: x.exp() + x, dynamic=False)(torch.ones(64))

    def use_headers(self, folder: str | None) -> None:
        self._headers = folder

    def _set_up_inductor(self) -> None:
        """Lets Inductor use the shared headers but build none, which would add 150 MB to this problem's cache."""
        warm_up()
        redirect_inductor_headers()
        inductor = vars(torch._inductor.codecache)
        if "_precompile_header" not in inductor:
            return
        precompile = inspect.unwrap(inductor["_precompile_header"])

        @functools.wraps(precompile)
        @functools.cache
        def if_built(*args: Any, **kwargs: Any) -> str | None:
            with contextlib.suppress(OSError):  # Inductor may look in the folder, but cannot add to it.
                return precompile(*args, **kwargs) if self._headers else None
            return None

        inductor.update(_precompile_header=if_built, _HEADER_DIR=self._headers or inductor["_HEADER_DIR"])

    def load(self, given: str) -> None:
        self.loaded = load_problem(Problem.model_validate_json(given), self.device, self.folder)
        self.models["eager"] = self.loaded.judged_model()
        # These are PyTorch's defaults, but for --tf32. Taking TF32 from cuDNN would make a baseline that nobody runs.
        torch.backends.cuda.matmul.allow_tf32 = self.loaded.problem.tf32
        torch.backends.cudnn.allow_tf32 = True

    def compile(self) -> None:
        """Compiles the baseline, unless it freezes weights: `compile_frozen` does that, with the timed weights."""
        if (name := compiler_of(self.loaded.problem)) in (None, FROZEN_COMPILE):
            return
        compiled: Any
        if isinstance(eager := self.models["eager"], Adapter):
            compiled = copy.copy(eager)
            compiled.compute = eager.framework.compiled(eager.model)
        else:
            self._set_up_inductor()
            backend = "inductor" if self.device == "cpu" else self._held_back
            compiled = _compiled(eager, backend=backend)
        compiled(*copied_all(self.loaded.judged_inputs(0)))
        self.models[str(name)] = compiled

    def _held_back(self, graph: torch.fx.GraphModule, example: list[Tensor]) -> Callable[..., Any]:
        """Compiles with Inductor, but runs eager until the benchmark has the device. A kernel's first launch autotunes
        it, and beside other work that would both choose badly and disturb whatever is being timed."""
        compiled = torch._dynamo.lookup_backend("inductor")(graph, example)
        return lambda *arguments: (compiled if self._may_launch else graph)(*arguments)

    def compile_frozen(self, name: str, inputs: list[Any], state: dict[str, Tensor]) -> None:
        """Compiles a baseline with frozen weights. They become constants, so it gets a model of its own."""
        self._set_up_inductor()
        model = self.loaded.judged_model()
        model.load_state_dict(state)
        options: dict[str, Any] = {"freezing": not self.loaded.problem.backward, "max_autotune": name == MAX_AUTOTUNE}
        with torch._inductor.config.patch(options):  # Dynamo reads `freezing` too, before Inductor gets its options.
            compiled = _compiled(model, options=options)
            compiled(*copied_all(inputs))
        self.models[name] = compiled

    def get_set(
        self, inputs: list[Any], state: dict[str, Tensor], updated: list[str], ripple: float, probe: str
    ) -> None:
        self.models["eager"].load_state_dict(state)
        restored = {name: state[name] for name in updated if name in state}
        self.bursts = Bursts(self.device, inputs, ripple, restored, probe)

    def burst(self, name: str, seeds: list[int]) -> dict[str, Any]:
        self._may_launch = True
        return self.bursts.run(self.models[name], seeds)

    def use_graph(self, name: str, wanted: bool) -> str | None:
        return self.bursts.use_graph(self.models[name], wanted)

    def leans_on_cudnn(self) -> bool:
        """Whether eager has cuDNN work in float32, which by default means TF32."""
        with _CudnnInFloat32() as watcher:
            self.models["eager"](*self.bursts.feed.inputs)
        return bool(watcher.is_seen)

    def memory(self, name: str, seed: int) -> dict[str, int | None]:
        return self.bursts.memory(self.models[name], seed)

    def breakdown(self) -> list[dict[str, Any]]:
        return self.bursts.breakdown(self.models["eager"])

    def limits(self) -> tuple[float, dict[str, float] | None]:
        return limits(self.models["eager"], self.bursts)


def _compiled(model: torch.nn.Module, **how: Any) -> Any:
    """Of a training step, only the model is compiled, as in a user's training loop."""
    if isinstance(model, TrainingStep):
        return TrainingStep(model.model, torch.compile(model.model, dynamic=False, **how))
    return torch.compile(model, dynamic=False, **how)


class _CudnnInFloat32(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in ("convolution", "_convolution", "_cudnn_rnn"):
            self.is_seen |= args[0].dtype == torch.float32
        return func(*args, **(kwargs or {}))
