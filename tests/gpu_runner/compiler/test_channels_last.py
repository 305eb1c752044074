"""The layout pass, and the convolutions that run channels-last on a CPU."""

import itertools
import math
import random

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.convolution import ChannelsLastConvolution, Convolution, FilterPreparation, winograd_tile
from tests.support.generating import generate, problem
from tests.support.sweeps import swept

OWN = Schedule(products=True, winograd=True)
FROZEN = Schedule(products=True, winograd=True, algebra=True, holds=True)

NETWORK = problem(
    """x:
        x = F.max_pool2d(self.norm(self.stem(x)).relu(), 3, 2, 1)
        x = (x + self.dense(x)).relu()
        y = F.hardswish(self.depthwise(F.pad(self.wider(x), (0, 1, 0, 1))))
        y = self.grouped(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        return torch.cat([y, F.avg_pool2d(x, 2)[:, 3:]], 1), x""",
    "torch.randn(2, 3, 56, 72)",
    "self.stem, self.norm = nn.Conv2d(3, 20, 7, 2, 3, bias=False), nn.BatchNorm2d(20).eval(); "
    "self.dense, self.wider, self.gate = nn.Conv2d(20, 20, 3, 1, 1), nn.Conv2d(20, 84, 1), nn.Conv2d(84, 84, 1); "
    "self.depthwise, self.grouped = nn.Conv2d(84, 84, 3, 2, groups=84), nn.Conv2d(84, 30, 3, 1, 2, 2, groups=6)",
)


def templates(generated, kind, first=0):
    return [step.template for step in generated.program.steps[first:] if isinstance(step.template, kind)]


def turned(*made):
    """One problem of several layers on channels-last inputs. Each is its constructor and its input's shape."""
    init = f"self.layers = nn.ModuleList([{', '.join(f'nn.{layer}' for layer, _ in made)}])"
    names = ", ".join(f"x{k}" for k in range(len(made)))
    body = f"{names}: return tuple(layer(x.movedim(-1, 1)) for layer, x in zip(self.layers, [{names}]))"
    return problem(body, ", ".join(f"torch.randn{(n, *rest, c)}" for _, (n, c, *rest) in made), init)


@pytest.mark.parametrize("schedule", [FROZEN, *swept(OWN)], ids=["frozen", "not frozen"])
def test_a_network_runs_channels_last_and_gives_eagers_results(schedule):
    generated = generate(NETWORK, schedule=schedule)
    assert generated.program.partition().delegated == ()
    assert len(templates(generated, ChannelsLastConvolution)) == 6
    assert len(templates(generated, FilterPreparation, generated.program.frozen)) == (0 if schedule.holds else 6)
    generated.check(["normal", "random parameters", "+100", "NaNs"])


def test_only_a_convolution_with_a_reason_is_turned():
    source = problem(
        "x, y: return self.lone(x), self.patches(x).flatten(2).mT, self.after(y.mT), self.few(self.few(x))",
        "torch.randn(2, 3, 8, 8), torch.randn(2, 9, 8)",
        "self.lone, self.patches = nn.Conv2d(3, 8, 3), nn.Conv2d(3, 8, 4, 4); "
        "self.after, self.few = nn.Conv1d(8, 8, 2), nn.Conv2d(3, 3, 3)",
    )
    generated = generate(source, schedule=OWN)
    assert {own.filter.taps for own in templates(generated, ChannelsLastConvolution)} == {(4, 4), (1, 2)}
    assert len(templates(generated, Convolution)) == 3


def test_channels_last_weights_are_frozen_too():
    layer = "self.layer = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)"
    image = "torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last)"
    generated = generate(problem("x: return self.layer(x)", image, layer), schedule=FROZEN)
    assert [type(step.template) for step in generated.program.steps[generated.program.frozen :]] == [
        ChannelsLastConvolution
    ]


def test_the_tile_shrinks_where_weights_outweigh_pixels():
    def tile(batch, channels, side, frozen=True):
        return math.prod(winograd_tile((batch, channels, side, side), (channels, channels, 3, 3), 1, frozen))

    assert tile(1, 64, 56) == tile(8, 512, 7) == 16
    assert 16 > tile(1, 512, 7) > tile(1, 512, 7, frozen=False)
    assert tile(1, 512, 2) == math.prod(winograd_tile((1, 64, 224, 224), (64, 3, 3, 3), 1, frozen=True)) == 1


@pytest.fixture(scope="module")
def tiles():
    source = turned(
        ("Conv2d(34, 70, 3, padding=1)", (2, 34, 27, 23)),
        ("Conv2d(128, 128, 3, padding=1, groups=2)", (2, 128, 6, 19)),
        ("Conv2d(64, 72, 3, padding=1)", (24, 64, 2, 6)),
        ("Conv1d(40, 48, 3, padding=1)", (2, 40, 301)),
        ("Conv2d(12, 12, 3, padding=1, groups=12)", (2, 12, 5, 9)),
        ("Conv2d(80, 80, 5, stride=2, padding=2, groups=80)", (2, 80, 6, 33)),
    )
    generated = generate(source, schedule=OWN)
    used = [own.filter.tile for own in templates(generated, ChannelsLastConvolution)]
    assert sorted(used) == [(1, 1), (1, 1), (1, 4), (2, 2), (2, 4), (4, 4)]
    return generated


@pytest.mark.parametrize("threads", [1, 3])
def test_every_tile_gives_eagers_results(tiles, threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        tiles.check(["normal"])
    finally:
        torch.set_num_threads(usual)


@torch.no_grad()
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e9, -9999.0])
@pytest.mark.parametrize("place", ["a pixel", "a region", "a weight"])
def test_no_special_value_spreads_through_a_tile(tiles, place, value):
    torch.manual_seed(0)
    model, inputs = tiles.model(), [torch.randn_like(x).relu() for x in tiles.reference.inputs]
    usual = [layer(x.movedim(-1, 1)) for layer, x in zip(model.layers, inputs, strict=True)]
    for layer, x in zip(model.layers, inputs, strict=True):
        if place == "a weight":
            layer.weight[1].view(-1)[0] = value
        elif place == "a pixel":
            x[0].flatten(0, -2)[10, 3] = value
        else:
            x[1, ..., 5:, :] = value
    for own, layer, x, before in zip(model(*inputs), model.layers, inputs, usual, strict=True):
        eager = layer(x.movedim(-1, 1))
        untouched = eager == before
        torch.testing.assert_close(own[untouched], eager[untouched], rtol=0, atol=2e-5)
        assert torch.equal(own.isfinite(), eager.isfinite())


def _random_layer(draw):
    rank, groups = draw.choice([1, 2, 2, 2]), draw.choice([1, 1, 1, 2, 5, 19])
    inputs, outputs = draw.choice([(1, 1), (1, 4), (3, 8), (12, 20)] if groups > 4 else [(2, 4), (7, 33), (48, 130)])
    taps, stride, dilation, padding, sides = (
        tuple(draw.choice(choices) for _ in range(rank))
        for choices in ([1, 2, 3, 3, 3, 3, 5], [1, 1, 1, 1, 2, 3], [1, 1, 1, 1, 2], [0, 1, 1, 4], [9, 14, 23, 61])
    )
    layer = f"Conv{rank}d({inputs * groups}, {outputs * groups}, {taps}, {stride}, {padding}, {dilation}, {groups})"
    return layer, (draw.choice([2, 3]), inputs * groups, *sides)


@pytest.mark.sweep
def test_depthwise_convolutions_give_eagers_results():
    settings = itertools.product([3, 5, 7], [1, 2])
    made = [(f"Conv2d(80, 80, {taps}, {step}, {taps - step}, groups=80)", (2, 80, 9, 31)) for taps, step in settings]
    made += [("Conv2d(16, 16, 7, padding=3, groups=16)", (2, 16, 2, 3)), ("Conv1d(32, 32, 3, groups=32)", (2, 32, 50))]
    generate(turned(*made), schedule=OWN).check(["normal", "NaNs"])


@pytest.mark.parametrize("seed", swept(*range(4)))
def test_random_convolutions_give_eagers_results(seed):
    draw = random.Random(seed)
    generated = generate(turned(*(_random_layer(draw) for _ in range(12))), schedule=OWN)
    assert len(templates(generated, ChannelsLastConvolution)) == 12
    generated.check(["normal", "NaNs"])
