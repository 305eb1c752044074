"""Sums down columns share a pass over memory with a nest that walks along the rows."""

import pytest
import torch

from tests.gpu_runner.compiler.passes.tracing import compiled, traced
from tests.support.generating import SCHEDULES, generate, problem
from tests.support.sweeps import swept
from tests.support.triton_on_cpu import compiled_for_sm_90, interpreted

aten = torch.ops.aten
INPUTS = "torch.randn(3, 29, 48), torch.randn(3, 29, 48)"
NORM = "(x * y).sum((0, 1)), x - y * (x * y).mean(-1, keepdim=True), x.sum((0, 1))"
BIAS = "(z := x[..., :37] * y[..., :37].sigmoid()), z.flatten(0, 1).sum(0)"
GATED = "(z := torch.cat([x * y, x * x], -1)), z.sum((0, 1), keepdim=True)"
CENTRED = "x - x.sum((0, 1)) / 87, (x * 2).transpose(1, 2).contiguous()"


def norm_gradients(grad, x, mean, rstd, weight):
    return list(aten.native_layer_norm_backward(grad, x, [x.shape[-1]], mean, rstd, weight, weight, [True] * 3))


def bias_gradient(grad, x, weight):
    inner = aten.gelu_backward(grad, x)
    return [inner @ weight, x.t() @ inner, inner.sum(0)]


def passes_over(program, buffer):
    return sum(buffer in step.reads for step in program.steps)


@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_a_layer_norms_three_gradients_read_memory_once(dsl):
    x, row = torch.empty(4, 100, 256), torch.empty(4, 100, 1)
    program = compiled(traced(norm_gradients, x, x.clone(), row, row.clone(), torch.empty(256)), dsl).program
    assert [passes_over(program, given) for given in program.inputs[:2]] == [1, 1]


@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_a_bias_gradient_is_added_up_where_its_terms_are_written(dsl):
    program = compiled(
        traced(bias_gradient, torch.empty(400, 64), torch.empty(400, 64), torch.empty(64, 8)), dsl
    ).program
    assert [store.sums_columns for store in program.nests[0].stores] == [False, True]


def test_norms_that_return_their_statistics_stay_one_nest():
    def over_channels(x):
        length = x.square().sum(1, keepdim=True).sqrt()
        return [x / length, length]

    forwards = [
        lambda x: [total := x * 2, *aten.native_layer_norm(total, [64], None, None, 1e-5)],
        lambda x: list(aten.native_group_norm(x, None, None, 4, 12, 64 * 64, 3, 1e-5)),
        over_channels,
    ]
    assert [len(compiled(traced(f, torch.empty(4, 12, 64, 64))).program.nests) for f in forwards] == [1, 1, 1]


@pytest.mark.parametrize("results", [NORM, *swept(BIAS, GATED, CENTRED)])
@pytest.mark.parametrize("schedule", [SCHEDULES[0], *swept(*SCHEDULES[1:])])
def test_values_at_any_number_of_rows(results, schedule):
    generated = generate(problem(f"x, y: return {results}", INPUTS), schedule=schedule)
    assert any(nest.block_rows for nest in generated.program.nests) == (results != CENTRED)
    generated.check()


@pytest.mark.parametrize("results", [NORM, *swept(BIAS, GATED)])
@pytest.mark.parametrize("schedule", [SCHEDULES[2].model_copy(update={"resident": 128}), *swept(*SCHEDULES[:2])])
def test_values_in_triton(results, schedule):
    generated = generate(problem(f"x, y: return {results}", INPUTS), "triton", schedule)
    assert any(nest.block_rows for nest in generated.program.nests)
    with interpreted(generated) as model:
        generated.check(["normal"], model)


@pytest.mark.sweep
@pytest.mark.parametrize("results", [NORM, BIAS])
def test_triton_compiles_them(results):
    schedule = SCHEDULES[0].model_copy(update={"tile": 128})
    assert compiled_for_sm_90(generate(problem(f"x, y: return {results}", INPUTS), "triton", schedule))


@pytest.mark.sweep
def test_sums_are_accurate_and_the_same_on_any_number_of_threads():
    kernel = generate(problem("x: return x * 2, x.sum(0)", "torch.randn(64, 16)")).model()
    x, threads, sums = torch.full((1_000_003, 16), 0.1), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with torch.no_grad():
                sums.append(kernel(x)[1])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*sums)
    torch.testing.assert_close(sums[0].double(), x.double().sum(0), rtol=1e-5, atol=0)
