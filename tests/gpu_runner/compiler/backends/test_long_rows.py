"""Rows that do not fit in registers, or do not start on a boundary: how often they are read, and how widely."""

import re

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule, Splitting
from tests.support.generating import generate, problem
from tests.support.gpu_lowering import check_emulated, for_a_gpu

LOOPED = Schedule(splitting=Splitting(min_rows=0), tile=32, width=2, resident=8)
ONLINE = {
    "softmax and norm": ("x.softmax(1), F.layer_norm(x, [101])", 2),
    "statistics": ("x.logsumexp(1), x.std(1), (x - x.mean(1, keepdim=True)).pow(2).mean(1), x.argmin(1)", 1),
}
needs_triton = [pytest.mark.toolchains, pytest.mark.needs("triton")]


def online(name):
    return problem(f"x: return {ONLINE[name][0]}", "torch.randn(5, 101)")


def extreme_rows():
    scales, offsets = torch.tensor([[1e-30, 1, 1e25, 1e37, 0], [0, 1e3, 0, 0, 3e38]])[:, :, None]
    return torch.randn(5, 101) * scales + offsets


def launches(generated):
    return re.findall(r"^ +(_nest\d+)\[", generated.source, re.M)


@pytest.mark.parametrize("name", ONLINE)
def test_statistics_take_one_pass(name):
    generated = generate(online(name), schedule=LOOPED)
    on_a_gpu = for_a_gpu(online(name), LOOPED)
    (region,) = on_a_gpu.program.partition(LOOPED.resident).regions
    assert region.bytes_read == ONLINE[name][1] * 5 * 101 * 4
    assert "ExpSum<" in generated.source and "Spread spread" in generated.source
    generated.check()


@torch.no_grad()
def test_an_online_variance_neither_overflows_nor_vanishes():
    x = extreme_rows()
    deviations = generate(online("statistics"), schedule=LOOPED).model()(x)[1]
    torch.testing.assert_close(deviations, x.double().std(1).float(), rtol=1e-3, atol=0)


def test_results_for_each_row_are_stored_by_the_nest_that_has_the_rows():
    body = "x: scale = x.abs().amax(1, keepdim=True) / 448; return (x / scale).to(torch.float8_e4m3fn), scale"
    generated = generate(problem(body, "torch.randn(5, 101)"))
    assert len(generated.program.nests) == 1
    generated.check(("normal", "spikes", "NaNs"))


def test_a_gpu_contracts_only_what_no_rounded_copy_can_cancel():
    def contractions(body):
        return for_a_gpu(problem(f"x, b: return {body}", "torch.randn(5, 64), torch.randn(64)")).source.count("tl.fma(")

    assert contractions("x * 0.3 + b, b - x * x") == 2
    assert contractions("x * x - b * b, (x * 0.3).softmax(1), (x * 10 + 0.5).floor()") == 0


def test_small_independent_nests_share_a_launch():
    inputs = "torch.randn(5, 64), torch.randn(7)"
    assert len(launches(for_a_gpu(problem("x, b: return x.sum(1), b * 2", inputs)))) == 1
    assert len(launches(for_a_gpu(problem("x, b: return b * x.sum(1).max()", inputs)))) == 2


class TestTriton:
    pytestmark = needs_triton

    @pytest.mark.parametrize("name", ONLINE)
    def test_online_reductions(self, name):
        check_emulated(for_a_gpu(online(name), LOOPED))

    @torch.no_grad()
    def test_welford_neither_overflows_nor_vanishes(self):
        from tests.support.triton_on_cpu import interpreted

        x = extreme_rows()
        with interpreted(for_a_gpu(online("statistics"), LOOPED)) as model:
            torch.testing.assert_close(model(x)[1], x.double().std(1).float(), rtol=1e-3, atol=0)

    @pytest.mark.parametrize(
        ("body", "width"),
        [
            ("(x * b).softmax(1)", 20001),
            pytest.param("x.softmax(1)", 1001, marks=pytest.mark.sweep),
            pytest.param("x + b", 5003, marks=pytest.mark.sweep),
        ],
    )
    def test_rows_of_an_odd_width_are_loaded_16_bytes_at_a_time(self, body, width):
        from tests.support.triton_on_cpu import compiled_for_sm_90

        inputs = f"torch.randn(9, {width}).bfloat16(), torch.randn({width}).bfloat16()"
        generated = for_a_gpu(problem(f"x, b: return {body}", inputs), Schedule(tile=2048))
        ptx = "".join(kernel.asm["ptx"] for kernel in compiled_for_sm_90(generated))
        assert re.search(r"ld\.global\S*\.v4\.b32", ptx) and re.search(r"st\.global\S*\.v4\.b32", ptx)
        check_emulated(generated, ("normal", "edges"))

    def test_both_sides_of_a_transposition_are_wide(self):
        from tests.support.triton_on_cpu import compiled_for_sm_90

        generated = for_a_gpu(
            problem("x, y: return y + x.permute(0, 3, 2, 1)", "torch.randn(2, 96, 3, 64), torch.randn(2, 64, 3, 96)")
        )
        (kernel,) = compiled_for_sm_90(generated)
        assert set(re.findall(r"(?:ld|st)\.global\S*?(\.v\d)?\.b32", kernel.asm["ptx"])) == {".v4"}
        check_emulated(generated, ("normal",))

    def test_the_autotuner_measures_again_at_another_size(self):
        from tests.support.triton_on_cpu import compiling

        generated = for_a_gpu(problem("x: return x * 2", "torch.randn(600, 64)"), Schedule(autotune=True))
        with compiling(), torch.no_grad():
            module = generated.module()
            for rows in (608, 624, 4800):
                module.ModelNew()(torch.randn(rows, 64))
        assert len(module._nest0.cache) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONLINE)
def test_online_reductions_on_a_gpu(name):
    generate(online(name), "triton", LOOPED, "cuda").check()
