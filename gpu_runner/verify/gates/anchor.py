"""This gate runs the user's own test command. It is theirs, so it runs unconfined, and only on their own machine."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from gpu_runner.verify.context import Gate, RejectedError, VerificationContext

SHOWN_LINES = 8


@dataclass
class Anchor(Gate):
    command: str
    environment: Mapping[str, str]
    timeout_s: float
    name: str = "anchor"

    def run(self, context: VerificationContext) -> str:
        # The command may time a kernel itself, and would then wait for this job's lease for ever.
        with context.sandbox.without_lease(context.device), tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                self.command,
                shell=True,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                outcome = (status := process.wait(self.timeout_s)) and f"exited with status {status}"
            except subprocess.TimeoutExpired:
                outcome = f"did not end within {self.timeout_s:g} s"
            finally:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if outcome:
                log.seek(max(log.seek(0, os.SEEK_END) - 2000, 0))
                context.notes += log.read().decode(errors="replace").strip().splitlines()[-SHOWN_LINES:]
                raise RejectedError(f"`{self.command}` {outcome}")
        return f"`{self.command}` passed"
