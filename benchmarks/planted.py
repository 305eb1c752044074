"""Programs with a known bottleneck, each with a variant in which one operator has 15% more to do.

`python -m benchmarks.planted FOLDER` records every one with torch.profiler.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

Step = Callable[[], object]
MORE = 1.15


class Program(NamedTuple):
    bottleneck: str
    build: Callable[[float], Step]
    """From the factor on the planted operator's work."""
    planted: str
    steps: int


def one_call(more: float) -> Step:
    x = torch.randn(8)
    return lambda: functools.reduce(lambda y, _: y + x, range(round(100 * more)), x)


def scalars(more: float) -> Step:
    x = torch.randn(64)

    def step() -> None:
        y = x
        for _ in range(20):
            y = y * 1.01 + 0.5
        for _ in range(round(40 * more)):
            y = torch.tanh(y)

    return step


def recurrence(more: float) -> Step:
    cell, tokens = nn.GRUCell(16, 16), torch.randn(20, 1, 16)

    def step() -> None:
        state = functools.reduce(lambda state, token: cell(token, state), tokens, torch.zeros(1, 16))
        for _ in range(round(60 * more)):
            state = state.cos()

    return step


def small_network(more: float) -> Step:
    network, x = nn.Sequential(*(m for _ in range(10) for m in (nn.Linear(32, 32), nn.ReLU()))), torch.randn(2, 32)
    return lambda: functools.reduce(lambda y, _: y.softmax(1), range(round(20 * more)), network(x))


def one_sum(more: float) -> Step:
    x, y, out = (torch.randn(round(16_000_000 * more)) for _ in range(3))
    return lambda: torch.add(x, y, out=out)


def elementwise(more: float) -> Step:
    x, y, z = torch.randn(12_000_000), torch.randn(12_000_000), torch.randn(round(12_000_000 * more))
    return lambda: ((x + y).relu(), z * 2)


def norms(more: float) -> Step:
    x, y = torch.randn(10_000, 1024), torch.randn(round(10_000 * more), 1024)
    return lambda: (F.layer_norm(x, (1024,)).sum(1), y.softmax(1))


def decode(more: float) -> Step:
    first, second, x = nn.Linear(4096, 6144), torch.randn(round(6000 * more), 4096), torch.randn(1, 4096)
    return lambda: (first(x).relu(), torch.mv(second, x[0]))


def one_product(more: float) -> Step:
    left, right = torch.randn(round(1024 * more), 1024), torch.randn(1024, 1024)
    return lambda: left @ right


def perceptron(more: float) -> Step:
    layer, x = nn.Linear(1024, 1024), torch.randn(512, 1024)
    left, right = torch.randn(round(640 * more), 1024), torch.randn(1024, 1024)
    return lambda: (F.gelu(layer(x)), left @ right)


def convolutions(more: float) -> Step:
    network = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())))
    x, batches = torch.randn(4, 128, 28, 28), torch.randn(round(40 * more), 192, 192)
    return lambda: (network(x), batches @ batches)


def transformer(more: float) -> Step:
    layer, x = nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True), torch.randn(2, 128, 512)
    batches = torch.randn(round(20 * more), 256, 256)
    return lambda: (layer(x), batches @ batches)


PROGRAMS = {
    "one_call": Program("launch", one_call, "aten::add", 30),
    "scalars": Program("launch", scalars, "aten::tanh", 30),
    "recurrence": Program("launch", recurrence, "aten::cos", 20),
    "small_network": Program("launch", small_network, "aten::softmax", 30),
    "one_sum": Program("bandwidth", one_sum, "aten::add", 20),
    "elementwise": Program("bandwidth", elementwise, "aten::mul", 20),
    "norms": Program("bandwidth", norms, "aten::softmax", 20),
    "decode": Program("bandwidth", decode, "aten::mv", 20),
    "one_product": Program("gemm", one_product, "aten::mm", 20),
    "perceptron": Program("gemm", perceptron, "aten::mm", 20),
    "convolutions": Program("gemm", convolutions, "aten::bmm", 20),
    "transformer": Program("gemm", transformer, "aten::bmm", 20),
}


def record(step: Step, steps: int, path: Path, shapes: bool = True) -> None:
    """As most people do: after a short warm-up, with no schedule."""
    with torch.no_grad():
        for _ in range(3):
            step()
        with profile(activities=[ProfilerActivity.CPU], record_shapes=shapes) as profiler:
            for _ in range(steps):
                step()
    profiler.export_chrome_trace(str(path))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--no-shapes", action="store_true")
    parser.add_argument("--only", choices=PROGRAMS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in [args.only] if args.only else PROGRAMS:
        program = PROGRAMS[name]
        for variant, more in (("plain", 1), ("planted", MORE)):
            record(program.build(more), program.steps, args.folder / f"{name}.{variant}.json.gz", not args.no_shapes)


if __name__ == "__main__":
    main()
