"""Samples whose results are an operator's outputs, and then the gradients of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from benchmarks.operators.samples import Sample, copy_of


@dataclass(frozen=True)
class Differentiated(Sample):
    wanted: list[bool] = field(default_factory=list)
    """Whether each tensor needs a gradient."""
    updates: bool = False
    """Whether the operator writes to an argument, which autograd allows only for a copy."""

    @property
    def forward(self) -> Sample:
        return Sample(**{each.name: getattr(self, each.name) for each in fields(Sample)})

    def leaves_from(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.detach().requires_grad_(wants) for tensor, wants in zip(tensors, self.wanted, strict=True)]

    def outputs(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Copies the outputs, since AOTAutograd would leave a view of an input, and its gradient, to PyTorch."""
        given = [leaf.clone() for leaf in leaves] if self.updates else leaves
        return [output.clone() for output in super().__call__(given)]

    @torch.enable_grad()
    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = self.leaves_from(tensors)
        return with_gradients([self.outputs(leaves)], [leaves])[0]


def with_gradients(outputs: Sequence[list[Tensor]], leaves: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    """Runs one backward pass for several samples, and returns each one's outputs and gradients."""
    roots = [(k, output) for own in outputs for k, output in enumerate(own) if output.requires_grad]
    wanted = [leaf for own in leaves for leaf in own if leaf.requires_grad]
    upstream = [_upstream(output, seed=k) for k, output in roots]
    found = iter(torch.autograd.grad([root for _, root in roots], wanted, upstream, materialize_grads=True))
    return [
        [*(output.detach() for output in own), *(next(found).detach() for leaf in given if leaf.requires_grad)]
        for own, given in zip(outputs, leaves, strict=True)
    ]


def _upstream(output: Tensor, seed: int) -> Tensor:
    """Draws numbers between -2 and 2 that are never 0, and are the same in float32 and float64."""
    whole = torch.randint(-1024, 1024, output.shape, generator=torch.Generator().manual_seed(seed))
    return (whole * 2 + 1).to(output.dtype) / 1024


def differentiated(sample: Sample, wanted: list[bool]) -> Differentiated | None:
    """Returns None if eager gives the sample no gradient, or an empty result."""
    copies = [copy_of(tensor) for tensor in sample.tensors]
    versions = [tensor._version for tensor in copies]
    if not all(result.numel() for result in sample(copies)):
        return None
    updates = versions != [tensor._version for tensor in copies]
    made = Differentiated(**vars(sample), wanted=wanted, updates=updates)
    try:
        made([copy_of(tensor) for tensor in sample.tensors])
    except (RuntimeError, ValueError):
        return None
    return made
