"""The C++ loops for memory that is not walked in plain order are chosen, and give eager's results."""

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule, Splitting
from tests.support.generating import generate, problem
from tests.support.sweeps import swept

SETS = ("own inputs", "NaNs", "infinities")
CASES = {
    "transposes": (
        "x, y: return x.mT.contiguous() + y, (x.mT * x.mT.flip(0)).contiguous().bfloat16()",
        "torch.randn(3, 141, 37), torch.randn(37, 141)",
        ".read(",
    ),
    "short rows": (
        "x, w: return x.softmax(-1) * w, x[..., 1:6].argmax(-1), x[..., 2:].amax(-1)",
        "torch.randn(2, 131, 13), torch.randn(13)",
        ".write(",
    ),
    "wraps": (
        "x: return x.roll(5, -1), x[..., 1:].reshape(len(x), -1, 7) * 2, x.roll(3, -1).cumsum(-1), x.roll(9)[..., ::2]",
        "torch.randn(3, 7, 90)",
        "first = last",
    ),
    "flags": (
        "a, b: return (a ^ b) | ~b, a[:, 3:] == b[0, 3:], a & a[:, :1]",
        "torch.rand(3, 171) < 0.5, torch.rand(3, 171) < 0.5",
        "omp simd",
    ),
    "lookups": (
        "x, at, n: return x.gather(1, at), x.scatter_add(1, at, x), torch.where(n < at, n, at), n >= -(2**32), n == at",
        "torch.randn(5, 21), torch.randint(21, (5, 21)), torch.randint(-2, 3, (5, 21)) * 2**31 + torch.arange(21)",
        "Longs::lt",
    ),
    "scattered rows": (
        "x, at, new, pixels: return x.index_add(0, at, new), pixels.T.contiguous()",
        "torch.randn(9, 131), torch.randint(9, (70,)), torch.randn(70, 131), torch.randn(1100, 3)",
        "== part",
    ),
    "masked chunks": ("x: return x.sum(1), x.amax(1)", "torch.randn(2, 1021)", "1021 - "),
}


@pytest.mark.parametrize(
    "name", ["transposes", "short rows", "lookups", *swept("scattered rows", "wraps", "flags", "masked chunks")]
)
def test_each_way_through_memory(name):
    body, inputs, sign = CASES[name]
    generated = generate(problem(body, inputs), schedule=Schedule(splitting=Splitting(chunk=256), prefetch=True))
    assert sign in generated.source.partition("_SIMD")[0]
    generated.check(SETS)


def test_an_index_is_refused_even_if_its_low_half_is_in_range():
    generated = generate(
        problem(*CASES["lookups"][:2]), schedule=Schedule(splitting=Splitting(chunk=256), prefetch=True)
    )
    x, at, n = generated.reference.inputs
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError)):
        generated.model()(x, at + 2**32 * (at == at[0, 0]), n)
