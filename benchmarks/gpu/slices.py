"""Runs as many steps as fit in one slice of time, each in a process of its own, and records each as it ends."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.results import Result

STDOUT, STDERR, CHILD_LOG = "stdout.txt", "stderr.txt", "children.txt"
LONGEST_SHARE = 0.8
"""A step that has had this much of a slice has hung: another slice would give it no more."""
_TAIL_CHARACTERS = 8000
_POLL_S = 0.1
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|ALLOC_FAILED|too large for this machine", re.IGNORECASE)


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    """`{}` in a word stands for the step's own folder."""
    read: Callable[[Path, int], Result]
    """Makes the result from that folder and the exit status."""
    files: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """Steps that may run side by side. Stages never overlap, since tests use the GPU without its lease."""

    steps: Callable[[], list[Step]]
    """This is asked when the stage is reached, because earlier results decide some steps."""
    lanes: int
    usual_s: float
    """No step is started with less of the slice left than this."""
    limit_s: float


class _Running:
    def __init__(self, step: Step) -> None:
        self.step, self.started = step, time.monotonic()
        self.had_company = False
        self._scratch = tempfile.TemporaryDirectory(prefix="fusewright-step-", ignore_cleanup_errors=True)
        self.folder = folder = Path(self._scratch.name)
        for name, text in step.files.items():
            (folder / name).write_text(text)
        own = {"FUSEWRIGHT_HOME": str(folder / "home"), "FUSEWRIGHT_CHILD_LOG": str(folder / CHILD_LOG)}
        with (folder / STDOUT).open("wb") as out, (folder / STDERR).open("wb") as err:
            self.process = subprocess.Popen(
                [word.replace("{}", str(folder)) for word in step.command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env={**os.environ, **own, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", **step.environment},
                process_group=0,
            )

    def stop(self) -> None:
        """Ends its processes. SIGABRT comes first, so that Python writes down where each thread was."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGABRT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.stop()
        self._scratch.cleanup()

    def printed(self) -> str:
        files = [self.folder / name for name in (STDOUT, STDERR, CHILD_LOG)]
        texts = {file.name: file.read_text(errors="replace").strip() for file in files if file.exists()}
        # A receipt is long, and its step has already said what matters in it.
        shown = {name: text for name, text in texts.items() if text and not text.startswith("{")}
        return "\n\n".join(f"The end of {name}:\n{text[-_TAIL_CHARACTERS:]}" for name, text in shown.items())


class Slice:
    def __init__(
        self, length_s: float, results: Mapping[str, Result], record: Callable[[str, Result, Path], None]
    ) -> None:
        """`record` gets each step's result and folder, and must put the result into `results`."""
        self._length_s, self._end = length_s, time.monotonic() + length_s
        self._results, self._record = results, record

    def run(self, stages: Sequence[Stage], is_due: Callable[[Step], bool]) -> None:
        """Runs the steps that are due. Those that others may have crowded out get another try alone: at once if they
        lacked memory, and after everything else if they lacked time, since they may simply hang."""

        def crowded_out(stage: Stage, lack: str) -> list[Step]:
            return [step for step in stage.steps() if (got := self._results.get(step.name)) and got.retry == lack]

        for stage in stages:
            self._run(stage, list(filter(is_due, stage.steps())), stage.lanes)
            self._run(stage, crowded_out(stage, "memory"), 1)
        for stage in stages:
            self._run(stage, crowded_out(stage, "time"), 1)

    def _run(self, stage: Stage, waiting: list[Step], lanes: int) -> None:
        limit_s = min(stage.limit_s, LONGEST_SHARE * self._length_s)
        running: list[_Running] = []
        with contextlib.ExitStack() as started:
            while True:
                while waiting and len(running) < lanes and self._end - time.monotonic() >= min(stage.usual_s, limit_s):
                    running.append(_Running(waiting.pop(0)))
                    started.callback(running[-1].close)
                if not running:
                    return
                for each in running:
                    each.had_company |= len(running) > 1
                time.sleep(_POLL_S)
                for each in list(running):
                    if result := self._result_of(each, limit_s):
                        running.remove(each)
                        self._record(each.step.name, result, each.folder)

    def _result_of(self, running: _Running, limit_s: float) -> Result | None:
        duration_s = time.monotonic() - running.started
        if (status := running.process.poll()) is not None:
            result = _read(running, status)
        elif duration_s > limit_s:
            result = Result(state="failed", detail=f"it did not end within {limit_s:.0f} s", retry="time")
        elif time.monotonic() > self._end:
            result = Result(state="cut", detail=f"the slice ended after {duration_s:.0f} s of it")
        else:
            return None
        running.stop()
        printed = running.printed()
        # A run may also pass with a worse kernel, if a better one found no memory.
        lacked_memory = result.state != "cut" and _OUT_OF_MEMORY.search(result.detail + result.diagnosis + printed)
        retry = "memory" if lacked_memory else result.retry
        diagnosis = result.diagnosis if result.state == "passed" else f"{result.diagnosis}\n\n{printed}".strip()
        return result.model_copy(
            update={"duration_s": duration_s, "diagnosis": diagnosis, "retry": retry if running.had_company else None}
        )


def _read(running: _Running, status: int) -> Result:
    try:
        return running.step.read(running.folder, status)
    except (OSError, ValueError, SyntaxError):  # Its output is missing, or is half of its JSON or XML.
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return Result(state="failed", detail=f"its process {ending}, and left no result")
