"""The warm parent of every child. It must never run a parallel operator or touch CUDA: neither survives a fork."""

import contextlib
import faulthandler
import gc
import json
import operator
import os
import signal
import socket
import sys
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from agent_runtime.errors import FusewrightError
from gpu_runner.measure.baselines import Baselines, warm_up
from gpu_runner.measure.schedules import Timer
from gpu_runner.problem.loading import describe
from gpu_runner.problem.memory import keep_freed_memory, release_if_above
from gpu_runner.sandbox.accelerators import create_device_nodes, finish_queued_work
from gpu_runner.sandbox.confinement import Confinement, paths
from gpu_runner.sandbox.wire import Wire
from gpu_runner.service.inspector import Inspector
from gpu_runner.service.packing.packer import Packer
from gpu_runner.service.workbench.sampler import Sampler
from gpu_runner.settings import settle_in
from gpu_runner.toolchains.ascendc.build import build_ascendc
from gpu_runner.toolchains.cuda.build import build_cuda
from gpu_runner.verify.candidate.candidate import Candidate
from gpu_runner.verify.candidate.compiler import Compiler
from gpu_runner.verify.reference.reference import Reference

ROLES: dict[str, type] = {
    role.__name__.lower(): role
    for role in (Inspector, Reference, Baselines, Candidate, Compiler, Timer, Sampler, Packer)
}


def main(control_fd: int) -> NoReturn:
    import torch._dynamo

    _offer_builders()
    create_device_nodes()
    control = socket.socket(fileno=control_fd)
    children: set[int] = set()
    python = paths.of_python()
    try:
        while True:
            message, fds, _, _ = socket.recv_fds(control, 65536, 1)
            if not message:
                break
            request = json.loads(message)
            if "warm" in request:
                reply = 0
                with contextlib.suppress(Exception):  # The child that needs it will meet the same error, and say so.
                    if not torch.cuda.is_available():  # Nothing promises that these imports leave CUDA alone.
                        warm_up()
            elif "end" in request:
                children.discard(request["end"])
                reply = _end(request["end"])
            else:
                gc.freeze()  # Or each child's collector would walk these objects, and so copy their pages.
                if (reply := os.fork()) == 0:
                    control.close()
                    _become_child(socket.socket(fileno=fds[0]), request | {"readable": request["readable"] + python})
                os.close(fds[0])
                # Done on both sides of the fork, so that the group exists before anyone signals it.
                with contextlib.suppress(OSError):
                    os.setpgid(reply, reply)
                children.add(reply)
            control.sendall(f"{reply}\n".encode())
    finally:
        for pid in children:
            _end(pid)
        os._exit(0)


def _offer_builders() -> None:
    """Provides `fusewright.kernels` without the rest of that package, which a child cannot import."""
    package, kernels = (
        sys.modules.setdefault(name, types.ModuleType(name)) for name in ("fusewright", "fusewright.kernels")
    )
    vars(package).update(kernels=kernels)
    vars(kernels).update(build_cuda=build_cuda, build_ascendc=build_ascendc)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _become_child(link: socket.socket, request: dict[str, Any]) -> NoReturn:
    try:
        os.setpgid(0, 0)
        link.set_inheritable(False)
        link.setblocking(True)
        # What a child prints is never evidence.
        log = os.open(request["log"] or os.devnull, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        warnings.simplefilter("ignore")
        with open(os.path.join(request["folder"], "stack"), "w") as stack:
            faulthandler.register(signal.SIGUSR1, stack)
            folder, cache = request["folder"], request["cache"]
            settle_in(folder, cache)
            Confinement(*request["confinement"]).enter(request["readable"], [folder, cache, *paths.writable()])
            keep_freed_memory()
            role = ROLES[request["role"]](request["device"], folder)
            _serve(Wire(link, request["device"], request["memory_bytes"]), role, bool(request["log"]))
    except EOFError:  # The supervisor has finished with it.
        pass
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(wire: Wire, role: object, is_logged: bool) -> None:
    while True:
        release_if_above(wire.max_bytes // 8)
        method, *args = wire.receive()
        try:
            with torch.no_grad():
                wire.send(["ok", _called(operator.attrgetter(method)(role), args)])
        except FusewrightError as error:
            wire.send([type(error).__name__, str(error)])
        except BaseException as error:  # noqa: BLE001  sys.exit() in the user's code is reported like any failure.
            if is_logged:
                print(f"In {type(role).__name__}.{method}:", traceback.format_exc(), file=sys.stderr, flush=True)
            wire.send(["raised", describe(error)])


def _called(method: Callable[..., Any], args: list[Any]) -> Any:
    """Calls a method, and leaves nothing running on the device: after the reply, a timing may have the lease."""
    try:
        result = method(*args)
    except BaseException:
        with contextlib.suppress(RuntimeError):  # The first error is the one to report.
            finish_queued_work()
        raise
    finish_queued_work()
    return result
