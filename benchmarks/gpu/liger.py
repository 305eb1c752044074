"""Times a delivered kernel against the same problem written with Liger's public operators, and prints the result."""

import argparse
import functools
import importlib
import random
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.results import Rival
from gpu_runner.measure.clock import Clock
from gpu_runner.measure.device_unit import unit_of
from gpu_runner.measure.intervals import interval, speedup
from gpu_runner.problem.loading import tensors_in
from gpu_runner.sandbox.lease import device_lease

ROUNDS = 48


def with_liger(name: str, model: Any) -> Callable[..., Any]:
    """Returns the problem's forward as a user of Liger would write it. What Liger lacks stays in PyTorch."""
    layers, ops = (importlib.import_module(f"liger_kernel.{part}") for part in ("transformers", "ops"))
    match name:
        case "add_rmsnorm":
            norm: torch.nn.Module = layers.LigerFusedAddRMSNorm(len(model.weight), eps=1e-6)
            norm.weight = model.weight
            return norm
        case "cross_entropy":
            loss: torch.nn.Module = layers.LigerCrossEntropyLoss()
            return loss
        case "gated_mlp":
            return lambda x: ops.LigerSiLUMulFunction.apply(model.gate(x), model.up(x))
        case "vocabulary_softmax":
            softmax = layers.LigerSoftmax()
            return lambda logits, temperature: softmax(logits / temperature[:, None].to(logits.dtype))
    raise ValueError(f"Liger has no operator for {name}")


def relative_error(found: Any, expected: Any) -> float:
    def error(own: Tensor, eager: Tensor) -> float:
        ratio = (own.float() - eager.float()).norm() / eager.float().norm()
        return float(ratio.nan_to_num(torch.finfo(ratio.dtype).max))  # JSON has neither NaN nor infinity.

    return max(map(error, tensors_in(found), tensors_in(expected)))


@torch.no_grad()
def compare(problem: Path, kernel: Path, device: str) -> Rival:
    lease = functools.partial(device_lease, device + unit_of(torch.device(device, 0)), lambda: None)
    with lease(shared=True):
        given = runpy.run_path(str(problem))
        with torch.device(device):
            arguments, inputs = given["get_init_inputs"](), given["get_inputs"]()
            model, ours = given["Model"](*arguments), runpy.run_path(str(kernel))["ModelNew"](*arguments)
        ours.load_state_dict(model.state_dict())
        calls = [functools.partial(each, *inputs) for each in (with_liger(problem.stem, model), ours)]
        expected = model(*inputs)
        with lease():  # The first calls may autotune.
            error = relative_error(calls[0](), expected)
            calls[1]()
            clock, times = Clock(device), (list[float](), list[float]())
            for _ in range(ROUNDS):
                for k in random.sample(range(2), 2):
                    times[k].append(clock.time_ms(calls[k])[1])
    return Rival(time_ms=interval(times[0]), speedup=speedup(*times), error=error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", type=Path)
    parser.add_argument("kernel", type=Path)
    args = parser.parse_args()
    print(compare(args.problem, args.kernel, "cuda").model_dump_json())
