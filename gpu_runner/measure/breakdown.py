"""Finds where a call's time goes: to each of PyTorch's operators, and to each kernel that a kernel file launches."""

import contextlib
import ctypes
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_runner.measure.clock import Clock
from gpu_runner.problem.loading import is_user_file, tensors_in

BUDGET_S, FEWEST_REPEATS, MOST_REPEATS = 0.4, 2, 20
MOST_PARTS, MOST_OPERANDS = 40, 3
_ALLOCATIONS = ("empty", "new_empty", "scalar_tensor", "_unsafe_view")


class _Site(NamedTuple):
    name: str
    line: int | None
    is_backward: bool
    is_own: bool


def breakdown(call: Callable[[], Any], prepare: Callable[[], None], clock: Clock) -> list[dict[str, Any]]:
    """Returns the fields of a `TimeShare` for each part of the call, the largest first.

    Plain calls alternate with calls whose parts are timed. What a plain call takes beyond its parts is in no share: it
    goes on Python, views and allocation. Each figure is the least of its repeats, since a disturbance only adds time.
    """
    start, plain_ms, timers = perf_counter(), list[float](), list[_Timer]()
    while len(timers) < FEWEST_REPEATS or (len(timers) < MOST_REPEATS and perf_counter() - start < BUDGET_S):
        prepare()
        plain_ms.append(clock.time_ms(call)[1])
        prepare()
        timers.append(timer := _Timer(clock))
        with _launches_through(timer), timer:
            call()
    last = timers[-1]
    least_ms = {site: min(t.times_ms[site] for t in timers if site in t.times_ms) for site in last.times_ms}
    if not (total_ms := sum(least_ms.values())):
        return []
    covered = min(min(sum(timer.times_ms.values()) for timer in timers) / min(plain_ms), 1)
    return [
        site._asdict()
        | {"share": covered * least_ms[site] / total_ms, "calls": last.calls[site], "shapes": last.shapes[site]}
        for site in sorted(least_ms, key=least_ms.__getitem__, reverse=True)[:MOST_PARTS]
    ]


class _Timer(TorchDispatchMode):
    """Times each operator of one call with the benchmark's clock, and notes which of the user's lines asked for it."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.times_ms, self.calls = defaultdict[_Site, float](float), Counter[_Site]()
        self.shapes: dict[_Site, str] = {}
        """The operands' shapes, or nothing if they differ from call to call."""
        self._clock, self._is_timing = clock, False
        self._forward_lines: dict[int, int | None] = {}
        """The line that made each of autograd's nodes, by the node's sequence number."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Hiding from Dynamo would import it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith(_ALLOCATIONS):  # Their time here would be that of calling them from Python.
            self._line()
            return func(*args, **(kwargs or {}))
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors_in(args)[:MOST_OPERANDS])
        return self.timed(name, False, shapes, func, *args, **(kwargs or {}))

    def _line(self) -> int | None:
        """Returns the user's line that is running, or in a backward pass the one whose node is."""
        line = _users_line()
        if (node := torch._C._current_autograd_node()) is not None:
            return line or self._forward_lines.get(node._sequence_nr())
        # Autograd has made the operator's node by now, so the latest number is that node's.
        self._forward_lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
        return line

    def timed(self, name: str, is_own: bool, shapes: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_timing:  # This is a part of the launch that is being timed, or it is the clock's own work.
            return run(*args, **kwargs)
        site = _Site(name, self._line(), torch._C._current_autograd_node() is not None, is_own)
        self._is_timing = True
        try:
            result, time_ms = self._clock.time_ms(lambda: run(*args, **kwargs))
        finally:
            self._is_timing = False
        self.times_ms[site] += time_ms
        self.calls[site] += 1
        if self.shapes.setdefault(site, shapes) != shapes:
            self.shapes[site] = ""
        return result


def _users_line() -> int | None:
    frame: FrameType | None = sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame.f_lineno if frame else None


@contextlib.contextmanager
def _launches_through(timer: _Timer) -> Iterator[None]:
    """Times the launches that pass no dispatcher: calls into a C library, and Triton's kernels."""
    with contextlib.ExitStack() as undo:
        for owner, attribute, name in list(_launchers()):
            launch, own = getattr(owner, attribute), vars(owner)
            if attribute in own:
                undo.callback(own.__setitem__, attribute, launch)
            else:
                undo.callback(own.pop, attribute)
            own[attribute] = functools.partial(timer.timed, name, True, "", launch)
        yield


def _launchers() -> Iterator[tuple[object, str, str]]:
    """Yields each object among the user's globals that launches a kernel, its attribute that does, and a name."""
    jit = sys.modules.get("triton.runtime.jit")
    modules = [m for m in list(sys.modules.values()) if is_user_file(getattr(m, "__dict__", {}).get("__file__", ""))]
    for name, value in (item for module in modules for item in vars(module).items()):
        if isinstance(value, ctypes.CDLL):  # It keeps each function that has been called.
            yield from ((value, own, own) for own, found in vars(value).items() if isinstance(found, value._FuncPtr))
        elif jit and isinstance(value, jit.KernelInterface):
            yield value, "run", name
