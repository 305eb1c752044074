"""Profiles each launch of a kernel with Nsight Compute, for the designer. It runs after the verdict."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

from agent_runtime.analysis.readers.formats.nsight import BRIEF, in_brief
from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.errors import InputError
from gpu_runner.sandbox.confinement import paths
from gpu_runner.sandbox.environment import child_environment
from gpu_runner.sandbox.processes import PACKAGES, PRELUDE, Sandbox
from gpu_runner.verify.context import readable_for

LIMIT_S, MOST_LAUNCHES = 120, 6
_START = "from gpu_runner.verify.candidate.profiled import main\nmain(sys.argv[2])"


def digest_of(sandbox: Sandbox, job: VerifyJob) -> str:
    """Returns a line for each launch, or nothing without a profiler. A failure gives a line, and changes no verdict."""
    machine = job.prepared.machine
    if machine.emulates or not machine.target.startswith("sm_") or not (ncu := shutil.which("ncu")):
        return ""
    with sandbox.folder() as folder, sandbox.lease(machine.device):
        readable = [*paths.readable(sandbox.settings), *readable_for(job.prepared.problem)]
        order = {"job": job.model_dump_json(), "confinement": astuple(sandbox.confinement), "readable": readable}
        Path(folder, "order.json").write_text(json.dumps(order))
        command = [ncu, "--csv", "--print-units", "base", "--profile-from-start", "off", "--clock-control", "none"]
        command += ["--launch-count", str(MOST_LAUNCHES), "--metrics", ",".join(BRIEF)]
        command += [sandbox.python or sys.executable, "-P", "-c", PRELUDE + _START, PACKAGES, folder]
        environment = child_environment(own_python=not sandbox.python) | {"LC_ALL": "C"}
        try:
            return digest(_output_of(command, environment))
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"Nsight Compute gave nothing: {type(error).__name__}"


def digest(printed: str) -> str:
    try:
        return in_brief(printed)
    except InputError as error:
        return f"Nsight Compute gave nothing: {error}"


def _output_of(command: list[str], environment: dict[str, str]) -> str:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:  # type: ignore[call-overload]
        try:
            return str(process.communicate(timeout=LIMIT_S)[0].decode(errors="replace"))
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
