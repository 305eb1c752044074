"""Many quick calls on inputs whose right results are known, for faults that come only sometimes or later."""

import itertools
import math
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpu_runner.child.caller import Caller
from gpu_runner.child.cases import copied
from gpu_runner.child.conduct import Kept
from gpu_runner.child.memory import bytes_of, overlap, same_bits
from gpu_runner.child.results import form_of, mutable_state, outputs_of, sharing

MOST_CALLS = 2200
PATIENCE_S = 10
"""A slow kernel is not held to the fewest calls for longer than this."""


class Known(NamedTuple):
    inputs: list[Any]
    results: dict[str, Tensor]


class _Stray(NamedTuple):
    distance: float
    call: int
    reply: dict[str, Any]


def repeat(caller: Caller, known: list[Known], fewest: int, budget_s: float) -> dict[str, Any]:
    """For each known case, the result that strayed furthest from it, if any did; the supervisor judges those."""
    strays: dict[int, _Stray] = {}
    faults: list[str] = []
    calls, start = 0, monotonic()
    apart = tree_map_only(Tensor, copied, known[0].inputs)
    state = Kept({k: t for k, t in mutable_state(caller.model, []).items() if k not in caller.updated})
    for which, inputs in itertools.cycle([(0, caller.inputs), (0, apart), (1, caller.inputs), (0, apart)]):
        pair = []
        for again in (False, True):  # Back to back, unless the call consumes its arguments.
            if caller.updated or not (again or (inputs is apart and calls > 4)):
                caller.refill(inputs, known[which].inputs)
            pair.append(caller.forward(inputs))
        given = mutable_state(caller.model, inputs)
        both = [outputs_of(returned) for returned in pair]
        shared = sharing(both[0], given)
        own = [name for name in both[0] if not set(shared[name]) & set(given)]
        for returned, outputs in zip(pair, both, strict=True):
            calls += 1
            if (distance := _distance(outputs, known[which].results)) and distance > strays.get(which, [0])[0]:
                results = {name: copied(output) for name, output in outputs.items()}
                strays[which] = _Stray(distance, calls, {"form": form_of(returned), "results": results})
        faults += [
            f"two calls in a row returned {k} in the same memory" for k in own if overlap(both[0][k], both[1][k])
        ]
        for name in own:  # The caller owns an output, and may overwrite it.
            bytes_of(both[1][name]).fill_(0xFF)
        del pair, both, returned, outputs
        spent_s = monotonic() - start
        if faults or calls >= MOST_CALLS or spent_s > (budget_s if calls >= fewest else PATIENCE_S):
            break
    faults += [*(f"it changed {change}" for change in state.changes()), *caller.harm_to_held()]
    return {"calls": calls, "strays": [[k, s.call, s.reply] for k, s in strays.items()], "faults": faults}


def _distance(outputs: dict[str, Tensor], results: dict[str, Tensor]) -> float:
    """0 only if every bit is the same."""
    furthest = 0.0 if outputs else math.inf
    for name, output in outputs.items():
        right = results.get(name)
        if right is None or type(output) is not Tensor or (output.dtype, output.shape) != (right.dtype, right.shape):
            return math.inf
        if not same_bits(output, right):
            wide = torch.promote_types(output.dtype, torch.float64)
            alike = (output == right) | (output.isnan() & right.isnan())
            error = (output.to(wide) - right.to(wide)).abs()
            furthest = max(furthest, float(error.masked_fill_(alike, 0).nan_to_num_(math.inf, math.inf).max()), 1e-300)
    return furthest
