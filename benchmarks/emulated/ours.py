"""Gets the kernel that `fusewright optimize` delivers, and counts it."""

import os
import tempfile
import warnings
from pathlib import Path

from agent_runtime.builtin.planner import _assess
from agent_runtime.contracts.jobs import DesignRequest, TuneJob
from agent_runtime.contracts.problem import Inspection, Problem
from gpu_runner.measure.traffic.counts import Needs, Traffic
from gpu_runner.measure.traffic.recording import needs_of, traffic_of
from gpu_runner.problem.hollow import Hollow
from gpu_runner.problem.loading import load_kernel, load_problem
from gpu_runner.problem.source import as_if_on_gpu, read_source
from gpu_runner.service.runner import Runner
from gpu_runner.toolchains.emulation import emulator

TARGET = "sm_90"


def delivered(runner: Runner, file: Path, target: str) -> tuple[Inspection, str]:
    """Takes the steps of a run up to the gates. A run delivers this kernel unless they reject it."""
    found = runner.inspect(Problem(source=read_source(file), filename=file.name, dsl="triton", target=target))
    is_worthwhile, _ = _assess(found)
    if not is_worthwhile:
        return found, found.reference
    schedules = runner.schedules(DesignRequest(partition=found.partition, machine=found.prepared.machine)).schedules
    return found, runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=schedules)).source


def pretend(cache: Path) -> None:
    """Makes this process compile Triton's launches for the target, for the rest of its life."""
    os.environ.update(TRITON_CACHE_DIR=str(cache / "triton"), TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"))
    emulator("triton", TARGET, compiling=True)


def count(problem: Problem, source: str) -> tuple[Traffic, Needs]:
    with tempfile.TemporaryDirectory() as folder, Hollow(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the PyTorch reference is running instead")
        loaded = load_problem(problem, "cpu", folder)
        inputs, source = loaded.inputs(0), as_if_on_gpu(source, "kernel.py")
        model = load_kernel(source, "kernel.py", loaded.packed_init_args(), problem, "cpu", folder)
        return traffic_of(model, inputs), needs_of(loaded.model(), inputs)
