"""Holds the sample that was kept of a timed call's results to the tolerance."""

import torch
from torch import Tensor

from gpu_runner.measure.bursts import sample_places
from gpu_runner.verify.context import Bench
from gpu_runner.verify.reference.reference import Case


def check_sample(bench: Bench, case: Case, samples: list[Tensor], seed: int, label: str) -> None:
    """The sampled elements are set among the reference's own, and only they are judged."""
    results = {}
    for expected, sample in zip(case["expected"], samples, strict=False):
        whole = expected["exact"].to(expected["dtype"], copy=True).contiguous()
        results[expected["name"]] = whole = torch.view_as_complex(whole) if sample.is_complex() else whole
        places = sample_places(whole.numel(), seed, whole.device)
        whole.view(-1)[places] = sample.to(whole.device)
        expected["excused"] = torch.ones(expected["exact"].shape, dtype=torch.bool, device=whole.device)
        expected["excused"].view(whole.numel(), 2 if sample.is_complex() else 1)[places] = False
        if expected["ranking"]:  # Among the reference's own choices, a tied index may stand twice.
            expected["ranking"]["distinct"] = False
    bench.check_results(results, case, f"{label}, in a sample of {max(map(len, samples), default=0)}")
