"""Makes the scorecard of one call, in a process whose emulator compiles launches and runs none."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from agent_runtime.contracts.scorecard import Scorecard, ScoredLaunch
from agent_runtime.contracts.verdict import Resources
from agent_runtime.errors import UndecidedError
from gpu_runner.measure.traffic.counts import Launch
from gpu_runner.measure.traffic.recording import Recorder, arguments_of
from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.toolchains.emulation.base import Hardware


def score_call(model: torch.nn.Module, inputs: Sequence[Any], hardware: Hardware) -> Scorecard:
    """The model must have been called before, so that its autotuners have chosen: the first config that fits."""
    recorder, own = Recorder(), list[ScoredLaunch]()
    with _watching_launches(hardware, recorder, own), recorder.watching(isinstance(model, TrainingStep)):
        returned = model(*inputs)
    library = [_counted(launch) for launch in recorder.launches if not launch.is_triton]
    is_counted = all(launch.bytes_moved is not None for launch in own)
    least = recorder.needs([inputs, *model.parameters(), *model.buffers()], returned, uses_all=not is_counted)
    return Scorecard(launches=(*own, *library), least_bytes=least.least_bytes, processors=hardware.target.processors)


@contextlib.contextmanager
def _watching_launches(hardware: Hardware, recorder: Recorder, own: list[ScoredLaunch]) -> Iterator[None]:
    """Every language tells `hardware` of a launch. Triton's are also followed through their IR."""
    jit = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    launch, run = hardware.launch, jit and jit.run

    def launching(resources: Resources) -> None:
        launch(resources)
        known = resources.model_dump(include={"threads", "registers", "spilled_bytes"}, exclude_none=True)
        own.append(ScoredLaunch(name=resources.kernel, blocks=resources.blocks, busy_blocks=resources.blocks, **known))

    def following(function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        assert run
        kernel = run(function, *args, grid=grid, warmup=warmup, **options)
        if not warmup:
            try:
                recorder.launched(kernel, *arguments_of(function, args, grid, options), options)
            except UndecidedError:
                own[-1] = own[-1].model_copy(update={"is_complete": False})
            else:
                counts = _counted(recorder.launches[-1]).model_dump(exclude_unset=True)
                own[-1] = own[-1].model_copy(update=counts)
        return kernel

    with contextlib.ExitStack() as undo:
        vars(hardware)["launch"] = launching
        undo.callback(vars(hardware).pop, "launch")
        if jit and hardware.target.device == "cuda":
            jit.run = following
            undo.callback(setattr, jit, "run", run)
        yield


def _counted(launch: Launch) -> ScoredLaunch:
    return ScoredLaunch(
        name=launch.name,
        by_pytorch=not launch.is_triton,
        is_matmul=launch.tensor_cores == "library",
        bytes_moved=launch.bytes.moved,
        bytes_requested=launch.bytes.requested,
        is_complete=launch.is_complete,
        operations=launch.operations,
        busy_blocks=launch.busy_programs,
        accesses=launch.accesses,
    )
