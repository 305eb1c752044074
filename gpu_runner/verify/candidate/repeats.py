"""Makes many quick calls on inputs with known results, to find faults that come only sometimes or later."""

import contextlib
import itertools
import math
import random
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_runner.problem.cases import copied, copied_all
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import bytes_of, is_large, overlap, same_bits
from gpu_runner.problem.results import equal_or_nan, form_of, mutable_state, outputs_of, sharing
from gpu_runner.verify.candidate.caller import Caller
from gpu_runner.verify.candidate.conduct import Snapshot
from gpu_runner.verify.draws import Drawing

MOST_CALLS, MOST_BACK_TO_BACK, MOST_IN_A_TURN = 2200, 512, 32
HELD_BYTES = 128_000_000
"""The most memory that results may take while they wait to be checked."""
PATIENCE_S = 10
"""A slow kernel is not held to the fewest calls for longer than this."""
_SWITCH_S = 1e-5
_BLOCK = 1 << 22


class Known(NamedTuple):
    inputs: list[Any]
    results: dict[str, Tensor]
    seed: int | None = None


class Deviations:
    """Keeps the result that differs most from each known case, if any does. The supervisor judges those."""

    def __init__(self, known: list[Known]) -> None:
        self.known, self.calls = known, 0
        self._furthest: dict[int, tuple[float, int, dict[str, Any]]] = {}

    def see(self, which: int, returned: Any) -> None:
        self.calls += 1
        outputs = outputs_of(returned)
        distance = _distance(outputs, self.known[which].results)
        if distance > self._furthest.get(which, [0])[0]:
            results = {name: copied(output) for name, output in outputs.items()}
            self._furthest[which] = distance, self.calls, {"form": form_of(returned), "results": results}

    def report(self, faults: Sequence[str] = ()) -> dict[str, Any]:
        strays = [(which, call, reply) for which, (_, call, reply) in self._furthest.items()]
        return {"calls": self.calls, "strays": strays, "faults": list(faults)}


def repeat(caller: Caller, known: list[Known], fewest: int, budget_s: float) -> dict[str, Any]:
    """Makes pairs of calls on tensors that are refilled in between, and overwrites and frees the results."""
    strays, faults, start = Deviations(known), list[str](), monotonic()
    apart = copied_all(known[0].inputs)
    state = Snapshot({k: t for k, t in mutable_state(caller.model, []).items() if k not in caller.updated})
    for which, inputs in itertools.cycle([(0, caller.inputs), (0, apart), (1, caller.inputs), (0, apart)]):
        pair = []
        for again in (False, True):  # With no refill between the two, unless the call consumes its arguments.
            if caller.updated or not (again or (inputs is apart and strays.calls > 4)):
                caller.refill(inputs, known[which].inputs)
            pair.append(caller.forward(inputs, known[which].seed))
        given = mutable_state(caller.model, inputs)
        both = [outputs_of(returned) for returned in pair]
        shared = sharing(both[0], given)
        own = [name for name in both[0] if not set(shared[name]) & set(given)]
        for returned in pair:
            strays.see(which, returned)
        reused = [name for name in own if overlap(both[0][name], both[1][name])]
        faults += [f"two calls in a row returned {name} in the same memory" for name in reused]
        for name in own:  # The caller owns an output, and may overwrite it.
            bytes_of(both[1][name]).fill_(0xFF)
        del pair, both, returned
        if faults or strays.calls >= MOST_CALLS or _is_enough(strays.calls, fewest, start, budget_s):
            break
    return strays.report([*faults, *(f"it changed {change}" for change in state.changes()), *caller.harm_to_held()])


def back_to_back(caller: Caller, known: list[Known], fewest: int, budget_s: float) -> dict[str, Any]:
    """Makes calls in a row, each with other values. Nothing is checked or freed until the last has returned."""
    draw, strays = random.Random(0), Deviations(known)
    least = 2 if is_large(known[0].results.values()) else 4
    steps = [draw.randrange(1, len(known)) for _ in range(_affordable(caller, known, MOST_BACK_TO_BACK, least))]
    order = [total % len(known) for total in itertools.accumulate(steps)]
    queue, returned, start = _arguments(caller, known, order), [], monotonic()
    for which, inputs in zip(order, queue, strict=True):
        caller.restore()
        returned.append(caller.forward(inputs, known[which].seed))
        if _is_enough(len(returned), fewest, start, budget_s):
            break
    for which, result in zip(order, returned, strict=False):
        strays.see(which, result)
    return strays.report(list(caller.harm_to_held()))


def from_two_threads(callers: Sequence[Caller], known: list[Known], fewest: int, budget_s: float) -> dict[str, Any]:
    """Calls from two threads, with different values. The probe follows one caller, so operators go unwatched."""
    strays, lock, counts = Deviations(known), threading.Lock(), [0, 0]
    turn = _affordable(callers[0], known, 2 * MOST_IN_A_TURN, least=2) // 2
    orders = [[0] * turn, [1 + k % (len(known) - 1) for k in range(turn)]]
    together = threading.Barrier(2)

    @torch.no_grad()
    def work(me: int) -> None:
        caller, order, queue = callers[me], orders[me], list[list[Any]]()
        try:
            while True:
                if caller.updated or not queue:
                    queue = _arguments(caller, known, order)
                together.wait()
                returned = []
                for which, inputs in zip(order, queue, strict=True):
                    caller.restore()
                    seed = known[which].seed
                    with contextlib.nullcontext() if seed is None else Drawing(caller.device, seed):
                        returned.append(caller.model(*inputs))
                    if _is_enough(counts[me] + len(returned), fewest, start, budget_s):
                        break
                counts[me] += len(returned)
                with lock:
                    for which, result in zip(order, returned, strict=False):
                        strays.see(which, result)
                if _is_enough(min(counts), fewest, start, budget_s):
                    return
        except threading.BrokenBarrierError:  # The other thread has finished.
            return
        finally:
            together.abort()

    usual_s, start = sys.getswitchinterval(), monotonic()
    sys.setswitchinterval(_SWITCH_S)
    try:
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(work, range(2)))
    finally:
        sys.setswitchinterval(usual_s)
    return strays.report()


def _is_enough(calls: int, fewest: int, start: float, budget_s: float) -> bool:
    return monotonic() - start > (budget_s if calls >= fewest else PATIENCE_S)


def _affordable(caller: Caller, known: list[Known], most: int, least: int) -> int:
    """Returns the number of calls whose results, and any arguments that they consume, can be held at once."""
    held = [*known[0].results.values(), *(tensors_in(known[0].inputs) if caller.updated else ())]
    return min(max(HELD_BYTES // max(sum(tensor.nbytes for tensor in held), 1), least), most)


def _arguments(caller: Caller, known: list[Known], order: list[int]) -> list[list[Any]]:
    """Returns each call's arguments. Calls on the same case share their tensors, unless a call consumes them."""
    if caller.updated:
        return [copied_all(known[which].inputs) for which in order]
    if is_large(tensors_in(known[0].inputs)):  # Earlier calls have been seen to leave their inputs alone.
        return [known[which].inputs for which in order]
    copies = {which: copied_all(known[which].inputs) for which in set(order)}
    return [copies[which] for which in order]


def _distance(outputs: dict[str, Tensor], results: dict[str, Tensor]) -> float:
    """Returns the largest difference between the results, which is 0 only if every bit is the same."""
    furthest = 0.0 if outputs else math.inf
    for name, output in outputs.items():
        right = results.get(name)
        if right is None or type(output) is not Tensor or (output.dtype, output.shape) != (right.dtype, right.shape):
            return math.inf
        if not same_bits(output, right):
            wide = torch.complex128 if output.is_complex() else torch.float64
            for ours, theirs in zip(output.reshape(-1).split(_BLOCK), right.reshape(-1).split(_BLOCK), strict=True):
                error = (ours.to(wide) - theirs.to(wide)).abs().masked_fill_(equal_or_nan(ours, theirs), 0)
                furthest = max(furthest, float(error.nan_to_num_(math.inf, math.inf).max()), 1e-300)
    return furthest
