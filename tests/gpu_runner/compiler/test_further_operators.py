"""Trigonometric and special functions, resampling, embedding bags and margin losses agree with eager."""

import itertools
import math

import pytest
import torch

from tests.support.generating import generate, problem
from tests.support.sweeps import swept

pytestmark = pytest.mark.filterwarnings("error:.*reference")

UNARY = {
    "sin": 2, "cos": 2, "tan": 4, "asin": 3, "acos": 2, "atan": 2, "sinh": 3, "cosh": 3, "asinh": 4, "acosh": 4,
    "atanh": 4, "erfc": 6, "erfinv": 3, "lgamma": 6,
}  # fmt: skip
BINARY = {"atan2": 2, "hypot": 2, "pow": 0.51, "fmod": 0, "copysign": 0}
"""How many ulps each function may be from float64's answer."""
EDGES = [0, 1e-45, 1e-38, 0.5, 1 - 2**-24, 1, 2, 2.5, 3, 10, 89.4, 149, 2**23 + 1, 1e30, 3.4e38, math.inf, math.nan]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def lowered(source, dsl="cpp", **options):
    generated = generate(source, dsl, **options)
    assert not generated.program.partition().delegated
    return generated


def operands():
    """Every pair of edge values, 4,000 floats of each exponent, ordinary numbers, and the floats nearest to poles."""
    torch.manual_seed(0)
    edges = torch.tensor([sign * value for value in EDGES for sign in (1.0, -1.0)])
    spread = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    usual, turns = torch.randn(100_000) * torch.tensor([0.5, 4, 30]).repeat(33_334)[:100_000], torch.arange(300_000.0)
    pairs = [
        torch.cartesian_prod(edges, edges).unbind(1),
        (spread, spread[torch.randperm(len(spread))]),
        (usual, usual.roll(1)),
        (usual, usual.roll(1).round()),
        ((turns.double() * math.pi / 2).float(), torch.full_like(turns, math.pi / 2)),
    ]
    return [torch.cat(column) for column in zip(*pairs, strict=True)]


def test_vector_functions_are_within_a_few_ulps_at_every_exponent():
    calls = [*(f"x.{name}()" for name in UNARY), *(f"x.{name}(y)" for name in BINARY)]
    generated, (x, y) = (
        lowered(problem(f"x, y: return {', '.join(calls)}", "torch.rand(50), torch.rand(50)")),
        operands(),
    )
    exact = generated.reference.model(x.double(), y.double())
    for (name, most), own, wide in zip((UNARY | BINARY).items(), generated.model()(x, y), exact, strict=True):
        nearest = wide.float()
        ulp = torch.exp2((torch.frexp(wide).exponent - 24.0).double()).clamp(min=2**-149)
        is_right = (own == nearest) | ((own - wide).abs() <= most * ulp) & (wide != 0) | own.isnan() & wide.isnan()
        is_right &= (nearest != 0) | (own.signbit() == nearest.signbit())
        assert is_right.all(), (name, x[~is_right][:3], y[~is_right][:3], own[~is_right][:3])


IMAGE = "torch.randn(2, 3, 7, 19)"
TABLE = "torch.randn(11, 21), torch.randint(0, 11, (5, 9))"
CASES = {
    "functions": (
        "x, y: return x.tan(), x.atan(), x.sinh(), x.cosh(), x.erfc(), x.asin(), x.acos(), x.asinh(), x.acosh(), "
        "x.atanh(), x.erfinv(), x.lgamma(), x.digamma(), x.atan2(y), x.hypot(y), x.copysign(y), x.fmax(y), x.fmin(y), "
        "x.signbit(), x.copysign(-2)",
        "torch.randn(5, 37), torch.randn(5, 37)",
    ),
    "resampling": (
        "x: return F.interpolate(x[:, 0], 41, mode='linear'), F.interpolate(x, scale_factor=2, mode='bilinear'), "
        "F.interpolate(x, (7, 12), mode='bilinear', align_corners=True), F.interpolate(x, (9, 30), mode='bicubic'), "
        "F.interpolate(x[:, None], (4, 5, 25), mode='trilinear'), F.interpolate(x, scale_factor=1.7), "
        "F.interpolate(x, (3, 50), mode='nearest-exact')",
        IMAGE,
    ),
    "even bags": (
        "w, i, k: return *(F.embedding_bag(i, w, mode=mode, padding_idx=padding) for mode in ('mean', 'max') "
        "for padding in (None, 3)), F.embedding_bag(i, w, mode='sum', per_sample_weights=k).tanh()",
        f"{TABLE}, torch.randn(5, 9)",
    ),
    "ragged bags": (
        "w, i, k, starts: return F.embedding_bag(i, w, starts, mode='mean', padding_idx=3), "
        "F.embedding_bag(i, w, starts, mode='sum', per_sample_weights=k).tanh(), "
        "F.embedding_bag(i, w, starts, mode='mean', include_last_offset=True)",
        "torch.randn(11, 21), torch.randint(0, 11, (45,)), torch.randn(45), torch.tensor([0, 0, 3, 4, 4, 30, 45])",
    ),
    "margin losses": (
        "x, t, labels, w: return F.multi_margin_loss(x, t), F.multi_margin_loss(x, t, 2, 0.5, w, reduction='none'), "
        "F.multilabel_margin_loss(x, labels, reduction='none')",
        "torch.randn(5, 19), torch.randint(0, 19, (5,)), torch.randint(-1, 6, (5, 19)), torch.rand(19)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    lowered(problem(*CASES[name])).check()


@pytest.mark.toolchains
@pytest.mark.needs("triton")
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["ragged bags", *swept(*(name for name in CASES if name != "ragged bags"))])
def test_in_triton(name):
    from tests.support.triton_on_cpu import compiled_for_sm_90, interpreted

    generated = lowered(problem(*CASES[name]), "triton")
    assert compiled_for_sm_90(generated)
    with interpreted(generated) as model:
        generated.check(["normal", "NaNs", "infinities"], model, other_batches=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    lowered(problem(*CASES[name]), "triton", device="cuda").check()


def test_a_bag_skips_its_padding_and_keeps_only_a_leading_nan():
    generated = lowered(problem(*CASES["even bags"]))
    table, scales = torch.randn(11, 21), torch.randn(5, 9)
    table[3], table[4, ::2], table[5] = math.inf, math.nan, -math.inf
    bags = torch.tensor([[3] * 9, [3, 4, *[1] * 7], [1, 4, *[3] * 7], [4, 2, *[3] * 7], [5, 3, *[5] * 7]])
    own, eager = generated.model()(table, bags, scales), generated.reference.model(table, bags, scales)
    torch.testing.assert_close(own, eager, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "argument", "limit"),
    [("even bags", 1, 11), ("ragged bags", 1, 11), ("margin losses", 1, 19), ("margin losses", 2, 19)],
)
def test_an_index_that_eager_refuses_is_refused(name, argument, limit):
    generated = lowered(problem(*CASES[name]))
    model = generated.model()
    for wrong, place in itertools.product((-2, limit, 2**40), (0, -1)):
        inputs = [tensor.clone() for tensor in generated.reference.inputs]
        inputs[argument].view(-1)[place] = wrong
        with pytest.raises((IndexError, RuntimeError)):
            model(*inputs)


def test_offsets_that_do_not_rise_from_zero_to_the_end_are_left_to_eager():
    generated = lowered(problem(*CASES["ragged bags"]))
    model, (*entries, _) = generated.model(), generated.reference.inputs
    for refused in ([1, 1, 3, 4, 4, 30, 45], [0, 0, 3, 4, 4, 30, 46]):
        with pytest.raises(RuntimeError):
            model(*entries, torch.tensor(refused))
    short = torch.tensor([0, 0, 3, 4, 4, 30, 40])  # Eager accepts this, and divides the last bag by a wrong count.
    torch.testing.assert_close(model(*entries, short), generated.reference.model(*entries, short))
