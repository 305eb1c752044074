"""The gradients of convolutions, and the layout of a network's images in training."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.ir.convolution import ChannelsLastConvolution, Filter, FilterGradient, gradient_blocking
from gpu_runner.compiler.passes.fuse import ExternCall
from tests.support.sweeps import swept
from tests.support.training import gradients_agree, halves, left_in_training, step, trained
from tests.support.training_kernels import compiled_for_training, steps_agree, training_kernel


class Layers(nn.ModuleList):
    """Independent layers, each with an input of its own."""

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def layers(*made, channels_last=True):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for _, shape in made]
    if channels_last:
        inputs = [x.movedim(1, -1).contiguous().movedim(-1, 1) for x in inputs]
    return Layers(layer for layer, _ in made), tuple(inputs)


def templates(half, kind):
    return [nest.template for nest in half.compiled.program.nests if isinstance(nest.template, kind)]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 5, 2, 2, bias=False), nn.BatchNorm2d(24), nn.ReLU())
        self.dense = nn.Sequential(nn.Conv2d(24, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24))
        self.shortcut = nn.Conv2d(24, 24, 1, 2)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        return (self.dense(x) + self.shortcut(x)).relu().mean((2, 3))


def test_a_network_trains_channels_last_and_its_gradients_are_laid_out_as_its_weights():
    torch.manual_seed(0)
    model, x = Network(), torch.randn(3, 3, 26, 30)
    ours = gradients_agree(model, x)
    assert left_in_training(ours) == set()
    _, backward = halves(ours)
    assert len(templates(backward, FilterGradient)) == 3
    assert [own.transposed for own in templates(backward, ChannelsLastConvolution)] == [True, True]
    saved = [given for given in backward.graph.inputs if given.value.shape[:2] == (3, 24) and given.value.shape[2:]]
    assert len(saved) >= 4 and all(given.strides[1] == 1 for given in saved)
    gradients = step(ours, model, [x])[2:]
    assert all(own.stride() == weight.stride() for own, weight in zip(gradients, model.parameters(), strict=False))


@pytest.mark.sweep
def test_a_kernel_file_trains_the_network_at_any_batch():
    torch.manual_seed(0)
    model, x = Network(), torch.randn(3, 3, 26, 30)
    compiled = compiled_for_training(model, x)
    assert not [s for s in (*compiled.program.steps, *compiled.backwards[0].steps) if isinstance(s, ExternCall)]
    graph = capture(model, [x], "cpu", backward=True)
    assert graph.orders and not graph.on("cuda").orders
    assert not any(given.strides for given in graph.on("cuda").backward.inputs if len(given.value.shape) == 4)
    ours = training_kernel(model, x)
    for batch in (3, 2, 7):
        steps_agree(ours, model, torch.randn(batch, 3, 26, 30))


@pytest.fixture(scope="module")
def transformed():
    model, inputs = layers(
        (nn.Conv2d(70, 136, 3, padding=1, bias=False), (2, 70, 15, 22)),
        (nn.Conv1d(64, 64, 3, padding=1, bias=False), (2, 64, 301)),
    )
    ours = gradients_agree(model, inputs)
    assert {own.filter.tile for own in templates(halves(ours)[1], FilterGradient)} == {(4, 4), (1, 4)}
    tiles = [{own.filter.tile for own in templates(half, ChannelsLastConvolution)} for half in halves(ours)]
    assert tiles[0] == {(2, 2), (1, 4)} and (4, 4) in tiles[1]
    return ours, model, inputs


@pytest.mark.parametrize("value", swept(math.nan, math.inf, -1e9))
def test_no_special_value_spreads_through_a_tile_of_a_filters_gradient(transformed, value):
    ours, model, inputs = transformed
    inputs = [x.clone().requires_grad_() for x in inputs]
    results = []
    for forward in (ours, exact := copy.deepcopy(model).double()):
        given = [x.detach().to(next(forward.parameters()).dtype, copy=True) for x in inputs]
        for x in given:
            x[0, 5].view(-1)[0] = value
        outputs = forward(*(x.requires_grad_() for x in given))
        # The upstream gradient is zero wherever a window holds the value, but not in the rest of its tile.
        upstream = [torch.arange(y.shape[-1]).ge(2).to(y.dtype).expand_as(y) for y in outputs]
        results.append(torch.autograd.grad(outputs, (exact if forward is exact else model).parameters(), upstream))
    for found, right in zip(*results, strict=True):
        torch.testing.assert_close(found, right.float(), rtol=0, atol=1e-3, equal_nan=True)


@pytest.mark.sweep
def test_gradients_are_the_same_on_every_run_and_right_on_any_threads(transformed):
    ours, model, inputs = transformed
    first, second = (step(ours, model, inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    _, backward = halves(ours)
    given = [torch.randn(own.value.shape) for own in backward.graph.inputs]
    given = [
        x if not own.strides else torch.empty_strided(x.shape, own.strides).copy_(x)
        for x, own in zip(given, backward.graph.inputs, strict=True)
    ]
    usual, right = torch.get_num_threads(), backward.run(list(given))
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(backward.run(list(given)), right, rtol=0, atol=1e-3)
    finally:
        torch.set_num_threads(usual)


def test_pixels_are_sliced_only_where_threads_lack_blocks():
    def slices(channels, side, threads):
        return gradient_blocking(Filter.of((channels, channels, 3, 3), 1), (8, channels, side, side), threads).slices

    assert (slices(64, 56, 1), slices(64, 56, 2), slices(64, 56, 16)) == (1, 2, 15)
    assert slices(512, 7, 2) == slices(512, 7, 16) == slices(64, 4, 16) == 1


def _random_layer(draw):
    rank, groups = draw.choice([1, 2, 2, 2]), draw.choice([1, 1, 1, 2, 5, 19])
    inputs, outputs = draw.choice([(1, 1), (1, 1), (4, 8), (12, 20)] if groups > 4 else [(4, 5), (7, 33), (72, 130)])
    taps, stride, dilation, padding, sides = (
        tuple(draw.choice(choices) for _ in range(rank))
        for choices in ([1, 2, 3, 3, 3, 3, 5], [1, 1, 1, 2, 2, 3], [1, 1, 1, 1, 2], [0, 1, 1, 4], [9, 14, 23, 37])
    )
    settings = {"dilation": dilation, "groups": groups, "bias": draw.random() < 0.3}
    if is_transposed := draw.random() < 0.3:
        settings["output_padding"] = tuple(draw.randrange(step) for step in stride)
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    return kind(inputs * groups, outputs * groups, taps, stride, padding, **settings), (2, inputs * groups, *sides)


@pytest.mark.parametrize("seed", swept(*range(6)))
def test_random_convolutions_have_eagers_gradients(seed):
    draw = random.Random(seed)
    model, inputs = layers(*(_random_layer(draw) for _ in range(10)), channels_last=seed % 3 < 2)
    assert left_in_training(gradients_agree(model, inputs)) == set()


@pytest.mark.sweep
def test_large_filters_are_prepared_by_their_tasks():
    model, inputs = layers((nn.Conv2d(400, 424, 3, padding=1), (8, 400, 7, 7)))
    ours = gradients_agree(model, inputs)
    assert [own.is_prepared for half in halves(ours) for own in templates(half, ChannelsLastConvolution)] == [False] * 2
    with torch.no_grad():
        model[0].weight[3, 4, 0, 0] = 1e4
        inputs[0][1, 2, 3, 4] = -1e9
    gradients_agree(model, inputs, ours=ours)


@pytest.mark.sweep
def test_what_has_no_template_is_a_library_call():
    model, inputs = layers(
        (nn.Conv3d(4, 6, 3, (1, 2, 1), 1), (2, 4, 5, 6, 7)),
        (nn.Conv2d(4, 8, 3, groups=4), (2, 4, 6, 7)),
        (nn.ConvTranspose1d(4, 4, 3, dilation=3, output_padding=2), (2, 4, 6)),
        channels_last=False,
    )
    steps = halves(gradients_agree(model, inputs))[1].compiled.program.steps
    assert [step.why.library for step in steps if isinstance(step, ExternCall)] == [True] * 3


@pytest.mark.sweep
def test_gradients_under_autocast_are_close_to_eagers():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Tanh(), nn.Conv2d(16, 16, 3)), torch.randn(2, 3, 20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        found, right = step(trained(model), model, [x]), step(model, model, [x])
    for own, eager in zip(found, right, strict=True):
        torch.testing.assert_close(own, eager, rtol=0, atol=0.03 * float(eager.detach().abs().max()))


@pytest.mark.sweep
def test_a_frozen_filter_saves_no_input_and_statistics_are_kept_without_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, bias=False))
    model[0].requires_grad_(False)
    x = torch.randn(3, 4, 21, 19)
    ours = gradients_agree(model, x)
    assert x.shape not in [given.value.shape for given in halves(ours)[1].graph.inputs]
    eager = copy.deepcopy(model)
    with torch.no_grad():
        torch.testing.assert_close([ours(x), *model.buffers()], [eager(x), *eager.buffers()], rtol=1e-4, atol=1e-4)
