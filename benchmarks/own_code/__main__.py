"""Optimises each function through the Python API, and checks that the kernel serves every way of calling it.

    python -m benchmarks.own_code [NAME ...]

It runs under FUSEWRIGHT_STRICT=1, so a call that would fall back is an error. It fails if one does, if a result is not
eager's, or if a kernel is not measured faster than both eager and torch.compile, as none is on a busy machine.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import fusewright
from benchmarks.own_code.matching import box_iou
from benchmarks.own_code.rope import rope_and_cache
from benchmarks.own_code.sampling import sample_top_p
from fusewright import Call


class Job(NamedTuple):
    function: Callable[..., Tensor]
    examples: list[Call]
    """The first is the one that is timed."""
    dynamic_shapes: dict[str, Any] | None
    calls: dict[str, Call]


def boxes(count: int) -> Tensor:
    corners = torch.rand(count, 2) * 600
    return torch.cat([corners, corners + torch.rand(count, 2) * 200 + 1], dim=1)


def matching() -> Job:
    a, b, mask = boxes(2000), boxes(300), torch.rand(2000, 300) > 0.2
    rows, columns = Dim("rows"), Dim("columns")
    calls = {
        "no mask": Call(a, b),
        "the mask by position": Call(a, b, mask),
        "the mask by keyword": Call(a, b, mask=mask),
        "all by keyword": Call(mask=mask, b=b, a=a),
        "the defaults' own values": Call(a, b, mask=None, eps=1e-7),
        "other counts": Call(boxes(777), boxes(41)),
        "other counts, masked": Call(boxes(50), boxes(901), mask=torch.rand(50, 901) > 0.5),
        "one box": Call(a, boxes(1)),
    }
    shapes = {"a": {0: rows}, "b": {0: columns}, "mask": {0: rows, 1: columns}}
    return Job(box_iou, [Call(a, b, mask=mask), Call(a, b)], shapes, calls)


def sampling() -> Job:
    logits = torch.randn(4, 32000) * 3
    calls = {
        "the defaults": Call(logits),
        "the defaults' own values": Call(logits, 0.9, temperature=0.8),
        "by keyword": Call(logits=logits, top_p=0.9),
        "a batch of 1": Call(torch.randn(1, 32000) * 3),
        "a batch of 32": Call(torch.randn(32, 32000) * 3),
    }
    return Job(sample_top_p, [Call(logits)], None, calls)


def rope() -> Job:
    angles = torch.outer(torch.arange(128.0), 10000 ** -torch.arange(0, 1, 1 / 64)).repeat(1, 2)

    def step(batch: int, tokens: int, start: int) -> dict[str, Tensor]:
        heads = {name: torch.randn(batch, count, tokens, 128) for name, count in (("q", 32), ("k", 8), ("v", 8))}
        caches = {name: torch.randn(batch, 8, 128, 128) for name in ("k_cache", "v_cache")}
        return heads | {"cos": angles.cos(), "sin": angles.sin(), "positions": torch.arange(tokens) + start} | caches

    calls = {
        "by position": Call(*step(4, 16, 5).values()),
        "by keyword": Call(**step(4, 16, 5)),
        "the last positions": Call(**step(4, 16, 112)),
        "one token": Call(**step(4, 1, 77)),
        "a longer prompt": Call(**step(4, 100, 0)),
        "a batch of 1": Call(**step(1, 16, 0)),
        "one token in a batch of 9": Call(**step(9, 1, 21)),
    }
    batch, tokens = Dim("batch"), Dim("tokens", max=128)
    shapes = {name: {0: batch, 2: tokens} for name in ("q", "k", "v")}
    shapes |= {"positions": {0: tokens}, "k_cache": {0: batch}, "v_cache": {0: batch}}
    return Job(rope_and_cache, [Call(*step(4, 16, 5).values())], shapes, calls)


JOBS = {"box_iou": matching, "top_p": sampling, "rope": rope}


@torch.no_grad()
def outcome(function: Callable[..., Tensor], call: Call) -> Any:
    """Returns the result, the arguments as the call left them, and the next random number."""
    args, kwargs = tree_map_only(Tensor, torch.clone, (call.args, call.kwargs))
    torch.manual_seed(0)
    return function(*args, **kwargs), args, kwargs, torch.rand(())


def run(name: str) -> bool:
    torch.manual_seed(0)
    job, start = JOBS[name](), time.monotonic()
    fast, receipt = fusewright.optimize(job.function, job.examples, dynamic_shapes=job.dynamic_shapes)
    print(f"{name} ({time.monotonic() - start:.0f} s): {receipt.summary}")
    timing = receipt.timing if receipt.timing and not receipt.timing.contention else None
    speedups = {label: baseline.speedup for label, baseline in timing.baselines.items()} if timing else {}
    for label, speedup in speedups.items():
        print(f"  {speedup.median:.2f}x over {label} ({speedup.low:.2f} to {speedup.high:.2f})")
    has_passed = receipt.outcome == "kernel" and len(speedups) > 1 and all(each.low > 1 for each in speedups.values())
    for label, call in job.calls.items():
        try:
            torch.testing.assert_close(outcome(fast, call), outcome(job.function, call))
            print(f"  served  {label}", flush=True)
        except (AssertionError, RuntimeError) as error:
            print(f"  FAILED  {label}: {error}", flush=True)
            has_passed = False
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(JOBS)}; the default is all")
    names = parser.parse_args().names or list(JOBS)
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"there is no {unknown[0]}")
    os.environ["FUSEWRIGHT_STRICT"] = "1"
    passes = [run(name) for name in names]
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
