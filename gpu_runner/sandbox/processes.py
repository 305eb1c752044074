"""Confined child processes with limits on time and memory, forked from a parent that has already imported torch."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import IO, Any

import psutil

from agent_runtime.errors import BY_NAME, InputError, UndecidedError
from agent_runtime.units import show_bytes
from gpu_runner.sandbox.accelerators import finish_queued_work
from gpu_runner.sandbox.confinement import Confinement, paths
from gpu_runner.sandbox.environment import child_environment
from gpu_runner.sandbox.lease import Hold, device_lease, without_lease
from gpu_runner.sandbox.protocol import ProtocolError
from gpu_runner.settings import Settings
from gpu_runner.targets import judging_device

_POLL_S = 0.1
# Our two packages are loaded by their place, which must not join sys.path: it may hold another Python's packages.
PRELUDE = """import importlib.machinery, importlib.util, sys
for name in ("agent_runtime", "gpu_runner"):
    spec = importlib.machinery.PathFinder.find_spec(name, [sys.argv[1]])
    spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
"""
PACKAGES = str(Path(__file__).parents[2])
# While it imports, it cannot see its socket close, so it asks to die with its parent (PR_SET_PDEATHSIG) until then.
_START = """import ctypes
prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
prctl(1, 9)
import torch
from gpu_runner.settings import interpret_triton
interpret_triton(not torch.cuda.is_available())
from gpu_runner.service.zygote import main
prctl(1, 0)
main(int(sys.argv[2]))"""


class ChildError(Exception):
    """The code in a child raised, crashed, hung or ran out of memory. The text says which, and where."""


class SlowChildError(ChildError):
    """The child gave no answer in time."""


class Sandbox:
    def __init__(self, settings: Settings, python: str | None = None) -> None:
        self.confinement = Confinement.required_by(settings)
        self.settings, self.python = settings, python
        if settings.child_log:
            try:
                open(settings.child_log, "a").close()
            except OSError as error:
                raise InputError(f"FUSEWRIGHT_CHILD_LOG cannot be written: {error}") from None
        self.units: dict[str, str] = {}
        """The id of the device that has been opened, for each type of device."""
        self._others: dict[str, Sandbox] = {}
        self.heartbeat: Callable[[], None] = lambda: None
        """This is called whenever a child is asked or waited for. It can end the job by raising."""
        self._scratch = tempfile.TemporaryDirectory(prefix="fusewright-", ignore_cleanup_errors=True)
        self._readable = paths.readable(settings)
        self._log = Path(self._scratch.name, "zygote.log")
        self._control, theirs = socket.socketpair()
        self._replies = self._control.makefile()
        with theirs, self._log.open("wb") as log:
            self._zygote = subprocess.Popen(
                [python or sys.executable, "-P", "-c", PRELUDE + _START, PACKAGES, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=child_environment(own_python=not python),
                start_new_session=True,  # Ctrl-C is the supervisor's to handle.
            )

    @property
    def alive(self) -> bool:
        return self._zygote.poll() is None

    def under(self, python: str | None) -> "Sandbox":
        """Returns a sandbox whose children run in another Python. It starts on first use, and closes with this one."""
        if python is None:
            return self
        if python in self._others and not self._others[python].alive:
            self._others.pop(python).close()
        if python not in self._others:
            self._others[python] = Sandbox(self.settings, python)
            self._others[python].heartbeat = lambda: self.heartbeat()
        return self._others[python]

    def close(self) -> None:
        """Closes the zygote's socket. The zygote then ends its children, as it does if the supervisor is killed."""
        for other in self._others.values():
            other.close()
        self._replies.close()
        self._control.close()
        try:
            self._zygote.wait(1)
        except subprocess.TimeoutExpired:  # Still importing, so it has no children.
            self._zygote.kill()
            self._zygote.wait()
        self._scratch.cleanup()

    def ask(self, request: dict[str, Any], fds: tuple[int, ...] = ()) -> int:
        with contextlib.suppress(OSError):
            socket.send_fds(self._control, [json.dumps(request).encode()], fds)
            if reply := self._replies.readline():
                return int(reply)
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        if self.python:
            advice = "it must be Python 3.11 or later, with Fusewright's [runner] extra installed"
            raise UndecidedError(f"the worker process in {self.python} ended ({last or 'no message'}); {advice}")
        raise UndecidedError(f"the runner's worker process ended: {last or 'no message'}")

    def lease(self, device: str, shared: bool = False) -> contextlib.AbstractContextManager[Hold]:
        return device_lease(device + self.units.get(device, ""), self.heartbeat, shared)

    def without_lease(self, device: str) -> contextlib.AbstractContextManager[None]:
        return without_lease(device + self.units.get(device, ""), self.heartbeat)

    def warm_up(self) -> None:
        """Has the zygote import torch.compile's machinery, so that no later child has to."""
        self.ask({"warm": True})

    def folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory(dir=self._scratch.name, ignore_cleanup_errors=True)

    @contextlib.contextmanager
    def readable_folder(self) -> Iterator[str]:
        """Yields a folder that every child may read, and none may write."""
        with self.folder() as folder:
            self._readable.append(folder)
            try:
                yield folder
            finally:
                self._readable.remove(folder)

    def lasting_folder(self, name: str) -> str:
        """Returns a folder in the user's cache; or, if that cannot be written, one that lasts as long as the runner."""
        path = Path(self.settings.cache, name)
        with contextlib.suppress(OSError):
            path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            (path := Path(self._scratch.name, name)).mkdir(exist_ok=True)
        return str(path)

    @contextlib.contextmanager
    def child(
        self, role: str, device: str, timeout_s: float, readable: Sequence[str] = (), cache: str | None = None
    ) -> Iterator["Child"]:
        """Starts a child in this role. Without a `cache` to share, nothing that the child compiles outlives it.

        On an accelerator, the calling thread shares the device's lease for as long as the child lives. That covers
        what the caller does with the child's tensors too. Timings get their turn between calls.
        """
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 21)
        with (
            ours,
            theirs,
            contextlib.nullcontext() if device == "cpu" else self.lease(device, shared=True) as hold,
            self.folder() as folder,
            open(os.path.join(folder, "stack"), "w+", errors="replace") as stack,
        ):
            start = {
                "role": role,
                "device": device,
                "folder": folder,
                "cache": cache or folder,
                "memory_bytes": self.settings.memory_bytes,
                "log": self.settings.child_log,
                "confinement": astuple(self.confinement),
                "readable": [*self._readable, self.lasting_folder("probe"), *readable],
            }
            with theirs:
                child = Child(self, self.ask(start, (theirs.fileno(),)), ours, device, timeout_s, stack, hold)
            try:
                yield child
            finally:
                child.end()


class Child:
    def __init__(
        self,
        sandbox: Sandbox,
        pid: int,
        link: socket.socket,
        device: str,
        timeout_s: float,
        stack: IO[str],
        hold: Hold | None,
    ) -> None:
        from gpu_runner.sandbox.wire import Wire  # Late, so that the zygote starts before we import torch.

        self.heartbeat = sandbox.heartbeat
        self.pid, self.timeout_s, self._stack = pid, timeout_s, stack
        self.decides = True
        """Whether its errors can end the job as bad input or undecided. A kernel's can only reject the kernel."""
        self._sandbox, self._memory_bytes = sandbox, sandbox.settings.memory_bytes
        link.settimeout(_POLL_S)
        self._wire = Wire(link, judging_device(device), self._memory_bytes, self._watch)
        self._status: int | None = None
        self._limit_s = self._deadline = 0.0
        self._hold, self._is_called = hold, False
        if hold:
            hold.workers.append(self._is_working)

    @property
    def alive(self) -> bool:
        return self._status is None

    def _is_working(self) -> bool:
        """Whether a call is under way. A child finishes its work on the device before it begins to reply."""
        if not self._is_called or time.monotonic() > self._deadline:
            return False
        (replies := select.poll()).register(self._wire.link, select.POLLIN)
        return not replies.poll(0)

    def call(self, method: str, *args: Any, at_least_s: float = 0) -> Any:
        """Calls a method in the child and returns its result."""
        self.start(method, *args, at_least_s=at_least_s)
        return self.finish()

    def start(self, method: str, *args: Any, at_least_s: float = 0) -> None:
        """Starts a call. `at_least_s` raises the time limit, for steps that are slow through no fault of the user's."""
        self.heartbeat()
        if self._hold:
            self._hold.give_way(self.heartbeat, finish_queued_work)
        self._limit_s = max(self.timeout_s, at_least_s)
        self._deadline = time.monotonic() + self._limit_s
        with self._translated():
            self._wire.send([method, *args])
        self._is_called = True

    def finish(self) -> Any:
        self._is_called = False
        with self._translated():
            match self._wire.receive():
                case ["ok", result]:
                    return result
                case ["raised", str(message)]:
                    raise ChildError(message)
                case [str(kind), str(message)] if kind in BY_NAME:
                    raise BY_NAME[kind](message) if self.decides else ChildError(message)
            raise ProtocolError("an unknown reply")

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            # It closes its socket a moment before it has an exit status.
            with contextlib.suppress(psutil.Error):
                while psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < self._deadline:
                    time.sleep(0.01)
            status = self.end()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            if -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS):
                cause += ", as after an access out of bounds"
            raise ChildError(f"its process {cause}") from None
        except ProtocolError as error:
            self.end()
            raise ChildError(f"its process sent {error}") from None

    def _watch(self) -> None:
        self.heartbeat()
        if time.monotonic() > self._deadline:
            place = self._where()
            self.end()
            raise SlowChildError(f"no answer within {self._limit_s:g} s{place}; --timeout changes the limit")
        with contextlib.suppress(psutil.Error):
            if sum(process.memory_info().rss for process in self._processes()) > self._memory_bytes:
                self.end()
                raise ChildError(f"its process used more than {show_bytes(self._memory_bytes)} of memory")

    def _processes(self) -> list[psutil.Process]:
        own = psutil.Process(self.pid)
        return [own, *own.children(recursive=True)]

    def cpu_s(self, own: bool) -> float:
        """Returns the CPU time of the processes that the child started, living or not, plus its own if `own`."""
        total = 0.0
        with contextlib.suppress(psutil.Error):
            for process in self._processes():
                times = process.cpu_times()
                total += times.children_user + times.children_system
                total += times.user + times.system if own or process.pid != self.pid else 0
        return total

    @contextlib.contextmanager
    def on_one_core(self, caller_first: bool) -> Iterator[None]:
        """Runs the child's threads one after another, which shows a missing barrier that lockstep hides.

        A woken thread usually pre-empts the one that woke it. Under SCHED_BATCH it waits, which gives the other order.
        """
        if not hasattr(os, "sched_setaffinity"):
            yield
            return
        cores, policy = os.sched_getaffinity(self.pid), os.sched_getscheduler(self.pid)
        # From any other policy, it may take privileges to get back.
        batch = caller_first and policy == os.SCHED_OTHER
        self._run_on({min(cores)}, os.SCHED_BATCH if batch else None)
        try:
            yield
        finally:
            self._run_on(cores, policy if batch else None)

    def _run_on(self, cores: set[int], policy: int | None) -> None:
        with contextlib.suppress(psutil.Error):
            for thread in psutil.Process(self.pid).threads() if self.alive else ():
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.id, cores)
                    if policy is not None:
                        os.sched_setscheduler(thread.id, policy, os.sched_param(0))

    def _where(self) -> str:
        """Returns the user's line that the child is stuck on, from the stack that SIGUSR1 makes it write."""
        with contextlib.suppress(OSError):
            os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.2)
            stack = self._stack.read(1 << 20)
            if found := re.search(r'File "[^"]*/user-code/[^"]*", line (\d+)', stack):
                return f", at line {found[1]}"
        return ""

    def pause(self) -> None:
        """Stops the child, since an idle process's OpenMP threads spin and would slow whichever one is being timed."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def end(self) -> int:
        if self._hold and self._is_working in self._hold.workers:
            self._hold.workers.remove(self._is_working)
        if self._status is None:
            self._status = self._sandbox.ask({"end": self.pid})
        return self._status
