"""Generated kernels agree with eager on NaN, infinity, signed zeros, huge values and indices out of range."""

import math

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from tests.support.generating import SCHEDULES, generate, problem

LOWEST = torch.finfo(torch.float32).min
TRITON = pytest.param("triton", marks=[pytest.mark.toolchains, pytest.mark.needs("triton"), pytest.mark.no_gpu])
pytestmark = pytest.mark.filterwarnings("error:.*reference")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def results(generated, *inputs, dsl="cpp"):
    """Pairs of the kernel's result and eager's."""
    if dsl == "cpp":
        own = generated.model()(*inputs)
    else:
        from tests.support.triton_on_cpu import compiled_for_sm_90, interpreted

        assert compiled_for_sm_90(generated)
        with interpreted(generated) as model:
            own = model(*inputs)
    return list(zip(own, generated.reference.model(*inputs), strict=True))


def assert_identical(pairs):
    for k, (own, eager) in enumerate(pairs):
        torch.testing.assert_close(own, eager, rtol=0, atol=0, equal_nan=True, msg=lambda text, k=k: f"{k}: {text}")
        assert torch.equal(own.signbit()[eager == 0], eager.signbit()[eager == 0]), k


def assert_close(pairs, tolerance=1e-4):
    for own, eager in pairs:
        torch.testing.assert_close(own, eager, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("dsl", ["cpp", TRITON])
def test_logarithms_and_exponentials_are_exact_at_whole_powers(dsl):
    body = "n, twos, tens: return n.exp2(), 2**n, twos.log2(), tens.log10()"
    generated = generate(problem(body, "torch.rand(277), torch.rand(277), torch.rand(76)"), dsl)
    n = torch.arange(-149.0, 128)
    tens = torch.tensor([10.0**k for k in range(-37, 39)])
    assert_identical(results(generated, n, n.double().exp2().float(), tens, dsl=dsl))


@pytest.mark.parametrize("dsl", ["cpp", TRITON])
def test_a_zero_keeps_its_sign(dsl):
    body = (
        "x: return x.ceil(), x.floor(), x.trunc(), x.round(), -x, x + 0, 0 - x, x * -0.0, x % 1, x.fmod(1), x // 3, "
        "x // -3, x.div(3, rounding_mode='trunc'), x[:, None].sum(1), torch.where(x > 0, x, -0.0)"
    )
    x = torch.tensor([-0.0, 0.0, -0.5, 0.5, -0.25, -1, 1, -2]).repeat(5)
    assert_identical(results(generate(problem(body, "torch.randn(40)"), dsl), x, dsl=dsl))


@pytest.mark.parametrize(("dsl", "schedule"), [("cpp", 0), ("cpp", 1), pytest.param("triton", 1, marks=TRITON.marks)])
def test_statistics_of_huge_and_tiny_rows(dsl, schedule):
    body = (
        "x: return F.layer_norm(x, [37]), F.group_norm(x[:, None], 1), x.std(1), x.t().contiguous().std(0), "
        "*torch.var_mean(x, 1)"
    )
    generated = generate(problem(body, "torch.randn(7, 37)"), dsl, SCHEDULES[schedule])
    x = torch.randn(7, 37, generator=torch.Generator().manual_seed(0))
    x[0], x[1], x[2], x[3, 5], x[4, 9] = LOWEST, -1e9 - 64, 1e20, LOWEST, 1e20
    x[5] *= 1e-30
    pairs = results(generated, x, dsl=dsl)
    # Eager's variance overflows in the rows with one huge value, and gives them 0 or NaN according to their length.
    exact = torch.nn.functional.layer_norm(x.double(), [37]).float()
    for own, eager in pairs[:2]:
        assert_close([(own[:3], eager[:3]), (own.view(7, 37), exact)])
    for own, eager in pairs[2:]:
        torch.testing.assert_close(own, eager, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("dsl", "dtype"), [("cpp", "float16"), ("cpp", "bfloat16"), pytest.param("triton", "float16", marks=TRITON.marks)]
)
def test_a_half_precision_intermediate_rounds_and_overflows(dsl, dtype):
    body = (
        "x, y: return (x * y).nan_to_num(), (x * y / 1024).isinf(), (x * y - x).isfinite(), (x * y + 0.1).float(), "
        "(x * y * 0.3).floor(), (x / y * y) == x, ((x + y) - y).clamp(-9, 9).int(), (x * y - y * x).isnan()"
    )
    generated = generate(problem(body, f"*torch.randn(2, 9, 64).to(torch.{dtype})"), dsl)
    x, y = (torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0)) * 300).to(getattr(torch, dtype))
    assert_identical(results(generated, x, y, dsl=dsl))


def test_a_matmul_overflows_float16_before_the_operators_fused_with_it():
    source = problem("x, y: return ((x @ y / 64).nan_to_num(),)", "*torch.randn(2, 20, 20).half()")
    x = torch.full((20, 20), 100.0).half()
    assert_identical(results(generate(source, schedule=Schedule(products=True)), x, x))


@pytest.mark.parametrize(("length", "products"), [(32, False), (1100, True)])
def test_causal_attention_hides_later_keys_and_values_where_eager_does(length, products):
    body = "q, k, v: return (F.scaled_dot_product_attention(q, k, v, is_causal=True),)"
    generated = generate(problem(body, f"*torch.randn(3, 1, 2, {length}, 8)"), schedule=Schedule(products=products))
    for spoilt, value in [(1, math.nan), (1, math.inf), (2, math.nan), (2, -math.inf)]:
        inputs = torch.randn(3, 1, 2, length, 8)
        inputs[spoilt, 0, 0, length // 2 :, 3] = inputs[spoilt, 0, 1, -2, 5] = value
        assert_close(results(generated, *inputs))


CONVOLUTIONS = problem(
    "x: return tuple(layer(x) for layer in self.layers)",
    "torch.randn(2, 8, 41, 30)",
    "self.layers = nn.ModuleList([nn.Conv2d(8, 6, 3, padding=1), nn.Conv2d(8, 5, 5, padding=2), "
    "nn.ConvTranspose2d(8, 5, 4, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)])",
)


@pytest.fixture(scope="module")
def convolutions():
    return generate(CONVOLUTIONS, schedule=Schedule(products=True, winograd=True))


@pytest.mark.parametrize("value", [math.nan, math.inf, -1e9, -9999.0, LOWEST])
@pytest.mark.parametrize("place", ["a pixel", "a region", "a weight"])
def test_winograds_transform_spreads_no_special_value(convolutions, place, value):
    model, x = convolutions.model(), torch.randn(2, 8, 41, 30)
    x = x.relu() if place == "a weight" else x
    usual = [layer(x) for layer in model.layers]
    if place == "a weight":
        for layer in model.layers:
            layer.weight[1, 0, 0, 0] = value
    else:
        x[(0, 3, 17, 11) if place == "a pixel" else (1, slice(None), slice(22, None))] = value
    for own, layer, before in zip(model(x), model.layers, usual, strict=True):
        eager = layer(x)
        untouched = eager == before
        torch.testing.assert_close(own[untouched], eager[untouched], rtol=0, atol=2e-5)
        assert value == LOWEST or torch.equal(own.isfinite(), eager.isfinite())


@pytest.mark.parametrize(
    ("lookup", "refused"),
    [
        ("x.gather(0, i[:, None])[:2]", -1),
        ("x[i][0]", -7),
        ("torch.where(i[:, None] < 6, x.index_select(0, i), 0)[1:3]", -1),
        ("F.pad(F.embedding(i, x), (0, 0, 0, -2))", -1),
        ("F.cross_entropy(x, i, reduction='none')[:1]", -1),
        ("torch.cat([x, F.embedding(i, x)])[0]", -1),
        ("x.index_add(0, i, x)", -1),
        ("(i // (i % 37 - 25))[0] + x.take(i)[0]", 25),
    ],
)
def test_an_index_that_is_never_read_is_still_checked_before_any_update(lookup, refused):
    source = problem(
        f"x, i, n: y = {lookup} * 2; n.add_(1); return y", "torch.randn(6, 6), torch.arange(6), torch.zeros(1)"
    )
    generated = generate(source)
    model, x, calls = generated.model(), torch.randn(6, 6), torch.zeros(1)
    for wrong in (refused, 36, 2**40):
        with pytest.raises((IndexError, RuntimeError)):
            model(x, torch.tensor([0, 1, 2, 3, 4, wrong]), calls)
    assert calls == 0
    assert_close([(model(x, torch.arange(6), calls), generated.reference.model(x, torch.arange(6), torch.zeros(1)))])
    assert calls == 1


@pytest.mark.parametrize("dsl", ["cpp", TRITON])
def test_a_chunk_that_is_masked_whole_spoils_no_softmax(dsl):
    generated = generate(problem("x: return x.softmax(1), x.logsumexp(1)", "torch.randn(2, 64)"), dsl, SCHEDULES[1])
    x = torch.randn(2, 64)
    x[0, 16:48] = -torch.inf
    assert_close(results(generated, x, dsl=dsl))
