"""What the forward graph saves for the backward one."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.frontend.training.partitioning import differentiating, partition
from tests.support.training import step
from tests.support.training_kernels import compiled_for_training, steps_agree, training_kernel

ROWS, WIDTH = 64, 32
ACTIVATION = ROWS * WIDTH * 4


def saved_by(forward, model, *args):
    """Returns the bytes of each saved tensor that is no input, parameter or result, and checks the gradients."""
    with differentiating(), decomposing(training=True) as table:
        backend = aot_autograd(
            fw_compiler=lambda graph, _: make_boxed_func(graph), partition_fn=partition, decompositions=table
        )
        torch.compiler.reset()
        compiled, saved = torch.compile(forward, backend=backend, fullgraph=True), []
        args = [arg.requires_grad_(arg.is_floating_point()) for arg in args]
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
            result = compiled(*args)
    given = {t.untyped_storage().data_ptr() for t in (result, *args, *(model.parameters() if model else ()))}
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return compiled, sorted(size for place, size in storages.items() if place not in given)


def large(sizes):
    return [size for size in sizes if size >= ROWS * WIDTH]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


FORMULAS = {
    "cross-entropy": lambda x, w: F.cross_entropy(x, torch.arange(ROWS) % WIDTH),
    "softmax": lambda x, w: x.softmax(-1) * w,
    "layer norm": lambda x, w: F.gelu(F.layer_norm(x, (WIDTH,), w, w)),
    "group norm": lambda x, w: F.silu(F.group_norm(x.view(2, WIDTH, -1), 4, w, w)),
    "rms norm": lambda x, w: x * x.pow(2).mean(-1, keepdim=True).rsqrt() * w,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_only_statistics_are_saved_beside_the_input(name):
    function, args = FORMULAS[name], (normal(ROWS, WIDTH), normal(WIDTH))
    compiled, sizes = saved_by(function, None, *args)
    assert sizes and not large(sizes)
    torch.testing.assert_close(step(compiled, None, args), step(function, None, args), rtol=1e-5, atol=1e-5)


def test_no_dropout_mask_is_saved():
    assert not large(saved_by(lambda x: F.dropout(x, 0.5).sin(), None, normal(ROWS, WIDTH))[1])


def test_no_copy_of_an_input_or_a_weight_is_saved():
    layer = nn.Linear(WIDTH, ROWS)
    assert not saved_by(torch.autocast("cpu")(layer.forward), layer, normal(ROWS, WIDTH))[1]


def test_repeated_heads_are_saved_once():
    def function(x, w):
        return (x @ w)[None].expand(4, -1, -1).reshape(-1, WIDTH) @ w

    assert saved_by(function, None, normal(ROWS, WIDTH), normal(WIDTH, WIDTH))[1] == [ACTIVATION]


def test_activations_and_their_gradients_are_epilogues():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

        def forward(self, x):
            x = F.gelu(self.first(x))
            return self.down(F.silu(self.gate(x)) * self.up(x))

    kernel = compiled_for_training(Gated(), normal(ROWS, WIDTH))
    assert all(nest.template for program in (kernel.program, kernel.backwards[0]) for nest in program.nests)


class Stack(nn.Module):
    def __init__(self, depth, call):
        super().__init__()
        self.call = call
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(depth)
        )

    def forward(self, x):
        for block in self.blocks:
            x = self.call(lambda h, block=block: h + block(h), x)
        return x


def test_each_layer_saves_its_stream_and_the_operands_of_its_matmuls():
    model = Stack(3, lambda block, x: block(x))
    assert large(saved_by(model, model, normal(ROWS, WIDTH))[1]) == [ACTIVATION] * (3 * 3 - 1)


def test_a_checkpoint_saves_only_its_input():
    model, args = Stack(3, lambda block, x: checkpoint(block, x, use_reentrant=False)), (normal(ROWS, WIDTH),)
    compiled, sizes = saved_by(model, model, *args)
    assert sizes == [ACTIVATION] * 2
    torch.testing.assert_close(step(compiled, model, args), step(model, model, args), rtol=1e-5, atol=1e-5)


@pytest.mark.sweep
def test_a_buffer_that_is_updated_is_not_read_again():
    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.full((WIDTH,), 2.0))

        def forward(self, x):
            result = x * (self.scale + 1)
            self.scale.mul_(0.5)
            return result

    ours = training_kernel(Decaying(), x := normal(ROWS, WIDTH))
    steps_agree(ours, Decaying(), x)
