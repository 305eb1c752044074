"""The child process that checks that a problem fits, runs and is deterministic, and exports its graph."""

import contextlib
import functools
import platform
import re
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Problem
from agent_runtime.errors import InputError, NoKernelError, UndecidedError
from agent_runtime.units import show_bytes
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.frontend.families import Capture, Exporter, Pins
from gpu_runner.compiler.frontend.outline import adapted_outline, outline
from gpu_runner.compiler.frontend.pinning import pinned
from gpu_runner.compiler.frontend.sizes.regions import with_one_batch
from gpu_runner.measure.caches import Cache, data_caches
from gpu_runner.measure.device_unit import unit_of
from gpu_runner.problem import sizing
from gpu_runner.problem.adapter import Adapter
from gpu_runner.problem.cases import copied
from gpu_runner.problem.dropout import with_masks
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.hints import Family
from gpu_runner.problem.hollow import LARGEST_EMULATED_BYTES, Hollow, hollow_if_large, is_too_large
from gpu_runner.problem.loading import Loaded, load_problem, located, tensors_in
from gpu_runner.problem.memory import dtype_name, same_bits
from gpu_runner.problem.reducing import Form, Reducer, Step
from gpu_runner.problem.results import is_dense
from gpu_runner.problem.sampling import LARGEST_SAMPLE_BYTES, Sampled, sample
from gpu_runner.service.placement import toolchain_of
from gpu_runner.service.wrapping import wrapped
from gpu_runner.verify.draws import is_sampling
from gpu_runner.verify.probe import torch_build
from gpu_runner.verify.reference import budget

RUNTIME_BYTES = 400_000_000
"""Roughly what a process takes once it has imported torch."""


class Inspector:
    loaded: Loaded
    reducer: Reducer

    def __init__(self, device: str, folder: str) -> None:
        self.folder = folder
        self._memory: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """The context in which `loaded` runs."""

    def devices(self) -> list[str]:
        """Lists the device types that are present, the best first."""
        present = [name for name in ("cuda", "npu") if hasattr(torch, name) and getattr(torch, name).is_available()]
        return [*present, "cpu"]

    def torch_build(self) -> tuple[str, int, str]:
        return torch_build()

    def toolchain(self, name: str, native: bool) -> dict[str, str]:
        return toolchain_of(name, native)

    def machine(self, device: str) -> dict[str, Any]:
        toolchain = {"python": platform.python_version(), "torch": str(torch.__version__)}
        if device != "cpu":
            properties = torch.get_device_module(device).get_device_properties(0)
            name, target = properties.name, _architecture(device, properties)
            toolchain |= {part: str(version) for part in ("cuda", "hip") if (version := getattr(torch.version, part))}
        else:
            wide = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability())
            name, target = _processor(), wide or ("neon" if platform.machine() in ("aarch64", "arm64") else "generic")
        caches = _caches(device)
        return {
            "device": device,
            "name": name,
            "target": target,
            "threads": torch.get_num_threads(),
            "toolchain": toolchain,
            "cache_bytes": {level: cache.size_bytes for level, cache in caches.items()},
            "cache_cpus": {level: cache.cpus for level, cache in caches.items() if cache.cpus},
            "unit": unit_of(torch.device(device, 0)),
        }

    def wrap(self, given: str, device: str) -> tuple[str, str]:
        return wrapped(Problem.model_validate_json(given), device, self.folder)

    def shrink(self, given: str) -> tuple[str, dict[str, str]]:
        problem = Problem.model_validate_json(given)
        assert problem.fit_bytes
        return sizing.shrink(problem, problem.fit_bytes, self.folder)

    def forms(self, given: str) -> list[Form]:
        self.reducer = Reducer(Problem.model_validate_json(given), self.folder)
        return self.reducer.forms()

    def longer(self, sizes: list[int], most_bytes: int) -> list[list[Step]]:
        return self.reducer.longer(sizes, most_bytes)

    def doubled(self, sizes: list[int]) -> str:
        return self.reducer.doubled(sizes)

    def check_size(self, given: str, device: str, memory_bytes: int) -> None:
        """Refuses a problem that is too large to be checked at its own size."""
        problem = Problem.model_validate_json(given)
        footprint, free = sizing.measure(problem, self.folder), _free_bytes(device, memory_bytes)
        if (
            footprint.needed_bytes > free
            and (needed_bytes := budget.needed_bytes(problem, footprint, self.folder)) > free
        ):
            raise UndecidedError(
                f"{problem.filename} is too large for this machine: its tensors take "
                f"{show_bytes(footprint.size_bytes)}, checking them needs about {show_bytes(needed_bytes)}, "
                f"and {show_bytes(max(free, 0))} is free. Shrink it with --fit 64MB or --set NAME=VALUE."
            )

    def run_once(self, given: str, device: str) -> list[str]:
        """Runs the reference, and returns the inputs' shapes. A CPU runs a large one hollow, and then reduced."""
        problem = Problem.model_validate_json(given)
        self._memory = hollow_if_large(problem, self.folder) if device == "cpu" else contextlib.nullcontext()
        with self._memory:
            self.loaded = load_problem(problem, device, self.folder)
            shapes, self._strided_outputs = self._run(self.loaded)
        if isinstance(self._memory, Hollow) and (small := self.forms(given)[0]).size_bytes <= LARGEST_EMULATED_BYTES:
            # Any other error may come of the reduction, and then the gates go on to a larger form.
            with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
                self._run(load_problem(problem.model_copy(update={"source": small.source}), device, self.folder))
        return shapes

    def strided_outputs(self) -> list[str]:
        return self._strided_outputs

    def _run(self, loaded: Loaded) -> tuple[list[str], list[str]]:
        """Returns the inputs' shapes, and the layout of each output that is dense but not contiguous."""
        model, inputs = loaded.model(), loaded.inputs(0)
        # The gates can judge dropout in training and sampling in inference, and no other draw.
        keeping_all = with_masks(lambda _, x, p: torch.ones_like(x, dtype=torch.bool))
        masking = keeping_all if loaded.problem.backward else contextlib.nullcontext()
        with _RefuseRandomness(loaded.device, loaded.problem), masking:
            result = model(*inputs)
        if isinstance(model, Adapter):
            self._refuse_variation(model)
        if not tensors_in(result):
            raise InputError(f"{loaded.problem.filename}: forward returns no tensor")
        if not any(tensor.numel() for tensor in tensors_in(result)):
            raise InputError(f"{loaded.problem.filename}: every output is empty; is one of its sizes 0?")
        if loaded.problem.backward:
            loaded.judged_inputs(0)  # This refuses a problem that has nothing to differentiate.
        strided = [t for t in tensors_in(result) if t.layout is torch.strided and is_dense(t) and not t.is_contiguous()]
        layouts = [f"{shape} with strides {t.stride()}" for shape, t in zip(_shapes(strided), strided, strict=True)]
        return _shapes(inputs), layouts

    def _refuse_variation(self, model: Adapter) -> None:
        """Compares two calls, since another framework's random draws can be seen only by their effect."""
        state, inputs = tree_map_only(torch.Tensor, copied, dict(model.state_dict())), self.loaded.inputs(0)

        def results() -> list[torch.Tensor]:
            model.load_state_dict(state)
            return [t.clone() for t in tensors_in(model(*tree_map_only(torch.Tensor, copied, inputs)))]

        for a, b in zip(results(), results(), strict=True):
            if not (same_bits(a, b) or (a.is_floating_point() and torch.allclose(a, b, 1e-3, 1e-5, equal_nan=True))):
                raise UndecidedError("cannot be decided: two calls of the model differ, so it has no one right answer")

    def listed_shapes(self) -> list[str]:
        with self._memory:
            return [", ".join(_shapes(case)) for case in self.loaded.listed_inputs(0)]

    def sample(self, given: str, device: str, seed: int, most_bytes: int, memory_bytes: int) -> list[Any]:
        problem = Problem.model_validate_json(given)
        with Hollow() if device == "cpu" and problem.framework == "torch" else contextlib.nullcontext():
            cases = len(load_problem(problem, device, self.folder).listed_inputs(0))
        return list(sample(problem, cases, seed, most_bytes, _free_bytes(device, memory_bytes), self.folder))

    def export(self, memory_bytes: int, emulated: bool) -> tuple[str, str | None]:
        """Returns the graph; or, if it cannot be exported, its outline and the reason."""
        problem = self.loaded.problem
        if problem.framework in FRAMEWORKS:
            graph = self._graph(self.loaded, adapted_outline, memory_bytes, Pins())
            label = FRAMEWORK_LABELS[problem.framework]
            return graph.model_dump_json(), f"kernels for {label} are written by models, and not by the generator"
        if emulated and not hasattr(self, "reducer"):
            self.reducer = Reducer(problem, self.folder)
        needs_pins = emulated and self.reducer.needs_pins
        is_hollow = needs_pins or (emulated and is_too_large(problem, self.folder))

        def graph_by(method: Capture) -> str:
            def export(source: str, pins: Pins) -> Graph:
                with Hollow() if is_hollow else contextlib.nullcontext():
                    loaded = self.loaded
                    if is_hollow or isinstance(self._memory, Hollow):
                        loaded = load_problem(problem.model_copy(update={"source": source}), "cpu", self.folder)
                    return self._graph(loaded, method, memory_bytes, pins)

            graph = pinned(self.reducer, export) if needs_pins else export(problem.source, Pins())
            is_for_gpu = emulated or self.loaded.device != "cpu"
            return (with_one_batch(graph) if is_for_gpu else graph).model_dump_json()

        try:
            return graph_by(functools.partial(capture, backward=problem.backward)), None
        except NoKernelError as error:
            return graph_by(functools.partial(outline, backward=problem.backward)), str(error)

    def _graph(self, loaded: Loaded, method: Capture, memory_bytes: int, pins: Pins) -> Graph:
        sampled = Sampled([], [], [])
        if Family.of(loaded.problem.source, loaded.problem.filename).hints:
            free = _free_bytes(loaded.device, memory_bytes)
            sampled = sample(loaded.problem, 0, 0, LARGEST_SAMPLE_BYTES, free, self.folder)
        return Exporter(loaded, method, sampled, self.folder, pins).graph()


def _shapes(inputs: list[Any]) -> list[str]:
    return [f"{dtype_name(t.dtype)}{list(t.shape)}" for t in tensors_in(inputs)]


def _free_bytes(device: str, memory_bytes: int) -> int:
    return int(torch.cuda.mem_get_info()[0]) if device == "cuda" else memory_bytes - RUNTIME_BYTES


def _architecture(device: str, properties: Any) -> str:
    """Names the target. An NPU reports `Ascend910B3`, say, and AMD adds features, as in `gfx942:xnack-`."""
    if device == "npu":
        return re.sub(r"(?<=910b).*", "", str(properties.name).lower())
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def _caches(device: str) -> dict[str, Cache]:
    if device == "cuda":
        return {"L2": Cache(torch.cuda.get_device_properties(0).L2_cache_size, None)}
    return data_caches() if device == "cpu" else {}


class _RefuseRandomness(TorchDispatchMode):
    def __init__(self, device: str, problem: Problem) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
        advice = "call module.eval() first" if problem.live else "pass --eval"
        if problem.eval:
            advice = "tie it to the mode, as in F.dropout(x, p, self.training)"
        self.advice = (
            f"If that is dropout, {advice}. Otherwise draw the numbers outside, and pass them in as an argument."
        )
        self.may_sample = not problem.backward and problem.framework == "torch" and device in ("cpu", "cuda")
        if problem.backward:
            self.advice = "In training, only the dropout of single elements can be judged, as nn.Dropout does it."

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.may_sample and is_sampling(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        # Attention is tagged as random even without dropout, so the tag only says where to look.
        before = self.state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if before is not None and not torch.equal(before, self.state()):
            message = (
                f"cannot be decided: forward draws random numbers ({func}), so it has no one right answer. "
                f"{self.advice}"
            )
            raise UndecidedError(located(message, traceback.extract_stack()))
        return result


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
