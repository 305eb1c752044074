"""The process that Nsight Compute starts: it confines itself, and calls a kernel once with the profiler on."""

import json
import os
from pathlib import Path

import torch

from agent_runtime.contracts.jobs import VerifyJob
from gpu_runner.problem.loading import load_kernel, load_problem
from gpu_runner.problem.precision import set_tf32
from gpu_runner.sandbox.confinement import Confinement, paths
from gpu_runner.settings import settle_in


@torch.no_grad()
def main(folder: str) -> None:
    order = json.loads(Path(folder, "order.json").read_text())
    job = VerifyJob.model_validate_json(order["job"])
    problem, device = job.prepared.problem, job.prepared.machine.device
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # What a kernel prints must not pass for the profiler's.
    os.dup2(1, 2)
    settle_in(folder, folder)
    # The profiler connects when CUDA starts, which confinement would refuse. The threads that this starts stay
    # unconfined, and run none of the user's code.
    torch.get_device_module(device).synchronize()
    Confinement(*order["confinement"]).enter([*order["readable"], *paths.of_python()], [folder, *paths.writable()])
    set_tf32(problem.tf32)
    loaded = load_problem(problem, device, folder)
    model = load_kernel(job.source, job.filename, loaded.packed_init_args(), problem, device, folder)
    inputs = loaded.judged_inputs(0)
    model(*inputs)
    with torch.cuda.profiler.profile():
        model(*inputs)
        torch.cuda.synchronize()
