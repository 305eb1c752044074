"""What an executable hands to PyTorch's CUDA graph trees, as far as that can be checked with no GPU."""

from types import SimpleNamespace
from unittest import mock

import torch
from torch._inductor.cudagraph_utils import check_for_mutation

from fusewright.backend.records import records_of


class Accumulate(torch.nn.Module):
    def forward(self, total, x):
        total.add_(x.exp())


@torch.no_grad()
def test_a_graph_that_only_updates_an_argument_is_described_so_that_pytorch_can_skip_it():
    model, args = Accumulate(), [torch.zeros(4), torch.ones(4)]
    torch.compile(model, backend="fusewright")(*args)
    (record,) = records_of(model)
    with (
        mock.patch("torch._inductor.compile_fx.cudagraphify") as cudagraphify,
        mock.patch.object(record.executable, "cudagraphs", True),
    ):
        record.executable._on_gpu(0, len(args))
    (_, static), given = cudagraphify.call_args
    assert len(given["stack_traces"]) == len(record.executable.module.call(list(args))) == 0
    described = SimpleNamespace(static_input_idxs=static, **given)
    assert "mutated inputs" in check_for_mutation(described, args, lambda _: False)
