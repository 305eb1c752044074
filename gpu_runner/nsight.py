"""A few lines from Nsight Compute about each launch of a kernel, for the designer. It runs after the verdict."""

import contextlib
import csv
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

from agent_runtime.contracts.jobs import VerifyJob
from gpu_runner.confinement import paths
from gpu_runner.gates.base import readable_for
from gpu_runner.sandbox import PACKAGES, PRELUDE, Sandbox
from gpu_runner.settings import child_environment

LIMIT_S, MOST_LAUNCHES = 120, 6
METRICS = {
    "gpu__time_duration.sum": "{} ns",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed": "DRAM at {}% of peak",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute at {}%",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy {}%",
    "launch__registers_per_thread": "{} registers",
    "launch__waves_per_multiprocessor": "{} waves",
    "lts__t_sector_hit_rate.pct": "L2 hits {}%",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum": "{} bank conflicts",
}
_START = "from gpu_runner.child.profiled import main\nmain(sys.argv[2])"


def digest_of(sandbox: Sandbox, job: VerifyJob) -> str:
    """Empty where there is nothing to profile with. A failure is told in a line, and changes no verdict."""
    machine = job.prepared.machine
    if machine.emulates or not machine.target.startswith("sm_") or not (ncu := shutil.which("ncu")):
        return ""
    with sandbox.folder() as folder, sandbox.lease(machine.device):
        readable = [*paths.readable(sandbox.settings), *readable_for(job.prepared.problem)]
        order = {"job": job.model_dump_json(), "confinement": astuple(sandbox.confinement), "readable": readable}
        Path(folder, "order.json").write_text(json.dumps(order))
        command = [ncu, "--csv", "--print-units", "base", "--profile-from-start", "off", "--clock-control", "none"]
        command += ["--launch-count", str(MOST_LAUNCHES), "--metrics", ",".join(METRICS)]
        command += [sandbox.python or sys.executable, "-P", "-c", PRELUDE + _START, PACKAGES, folder]
        environment = child_environment(own_python=not sandbox.python) | {"LC_ALL": "C"}
        try:
            return digest(_output_of(command, environment))
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"Nsight Compute gave nothing: {type(error).__name__}"


def digest(printed: str) -> str:
    lines = printed.splitlines()
    start = next((k for k, line in enumerate(lines) if line.startswith('"ID",')), len(lines))
    launches: dict[tuple[str, str], dict[str, str]] = {}
    for row in csv.DictReader(line for line in lines[start:] if line.startswith('"')):
        if row.get("Metric Name") in METRICS and row.get("Metric Value") not in (None, "n/a"):
            launches.setdefault((row["ID"], row["Kernel Name"][:60]), {})[row["Metric Name"]] = row["Metric Value"]
    if not launches:
        errors = (line.removeprefix("==ERROR==").strip() for line in lines if line.startswith("==ERROR=="))
        return f"Nsight Compute gave nothing: {next(errors, 'no kernel was profiled')[:200]}"
    return "\n".join(
        f"{kernel}: " + ", ".join(told.format(found[name]) for name, told in METRICS.items() if name in found)
        for (_, kernel), found in launches.items()
    )


def _output_of(command: list[str], environment: dict[str, str]) -> str:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:  # type: ignore[call-overload]
        try:
            return str(process.communicate(timeout=LIMIT_S)[0].decode(errors="replace"))
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
