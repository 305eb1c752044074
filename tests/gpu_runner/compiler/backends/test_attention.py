"""The C++ attention kernel: its masks, grouped heads and caches, at awkward sizes and on special values."""

import math

import pytest
import torch
import torch.nn.functional as F

from agent_runtime.contracts.schedule import Schedule
from fusewright.backend.records import records_of
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.ir.attention import FlashAttention
from tests.gpu_runner.toolchains.template_cases import DECODING, SDPA, WRITTEN_OUT, heads
from tests.support.generating import generate, problem
from tests.support.sweeps import swept

OWN = Schedule(products=True)
LOWEST = torch.finfo(torch.float32).min
CASES = WRITTEN_OUT | DECODING | SDPA
SIZES = {  # The rows, the keys, and the size of a head.
    "awkward": (37, 301, 20),
    "a few rows": (3, 40, 33),
    "a few rows, and keys enough to split": (2, 1300, 64),
    "past eager's first causal block": (530, 530, 8),
}


@pytest.fixture(autouse=True)
def _on_two_threads():
    """Three heads of keys do not divide between two threads, so each head is cut into parts."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def masked_three_ways(q, k, v, mask):
    options = [{"is_causal": True}, {"attn_mask": mask}, {"attn_mask": torch.where(mask, 0, LOWEST)}]
    return [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **option) for option in options]


def operands(rows, keys, size):
    """Returns queries, keys and values with the heads inside the rows, as projections leave them."""
    return [torch.randn(1, n, count, size).transpose(1, 2) for count, n in ((6, rows), (3, keys), (3, keys))]


def masks(rows, keys):
    padded, window, from_the_left = torch.ones(3, rows, keys, dtype=torch.bool)
    padded[:, keys // 3 :] = from_the_left[:, : rows // 2] = False  # The second leaves some rows nothing in view.
    return padded.clone(), window.tril(keys - rows).triu(keys - rows - 50), from_the_left.tril()


@pytest.fixture(scope="module")
def kernel():
    torch.compiler.reset()
    compiled = torch.compile(masked_three_ways, backend="fusewright")

    def run(*given):
        for tensor in given:
            torch._dynamo.maybe_mark_dynamic(tensor, (tensor.dim() - 2, tensor.dim() - 1))
        results = compiled(*given)
        assert all(
            not record.fallbacks and "torch.ops" not in record.executable.source for record in records_of(compiled)
        )
        return results

    return run


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_masked_keys_are_skipped_without_changing_the_result(kernel, sizes):
    given = operands(*sizes)
    for mask in masks(*sizes[:2]):
        torch.testing.assert_close(kernel(*given, mask), masked_three_ways(*given, mask), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("spoilt", "value"), [(0, math.nan), (1, math.nan), (1, math.inf), (2, -math.inf)])
@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
def test_a_special_value_under_a_mask_reaches_the_rows_that_it_does_in_eager(kernel, sizes, spoilt, value):
    given, mask = operands(*sizes), masks(*sizes[:2])[0]
    given[spoilt][0, 0, -2, 3] = value
    torch.testing.assert_close(
        kernel(*given, mask), masked_three_ways(*given, mask), atol=2e-5, rtol=1e-4, equal_nan=True
    )


def test_a_score_that_outweighs_its_mask_is_not_skipped(kernel):
    (q, k, v), mask = operands(*SIZES["awkward"]), masks(37, 301)[0]
    q[0, 0, 5, 0] = k[0, 0, -1, 0] = 1e20  # Their product is infinite, which no mask hides.
    expected = masked_three_ways(q, k, v, mask)
    assert expected[2][0, 0, 5].isnan().all()
    torch.testing.assert_close(kernel(q, k, v, mask), expected, atol=2e-5, rtol=1e-4, equal_nan=True)


def test_a_cache_whose_keys_and_values_grow_apart_is_one_native_call():
    def step(q, k, v, keys, values):
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True), keys, values

    torch.compiler.reset()
    compiled, (q, k, v) = torch.compile(step, backend="fusewright"), operands(1, 1, 16)
    cache = [torch.randn(1, 3, 5, 16) for _ in "kv"]
    for tensor in cache:
        torch._dynamo.maybe_mark_dynamic(tensor, 2)
    for _ in range(3):
        result, *longer = compiled(q, k, v, *cache)
        torch.testing.assert_close([result, *longer], list(step(q, k, v, *cache)))
        cache = longer
    (record,) = records_of(compiled)
    assert "torch.ops" not in record.executable.source and "flash::attend" in record.executable.source


def test_repeated_heads_are_not_copied():
    body = (
        "q, k, v, m: k, v = k.repeat_interleave(3, 1), v[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2); "
        "return F.scaled_dot_product_attention(q, k, v, m).transpose(1, 2).flatten(2)"
    )
    program = generate(problem(body, heads("2, 6, 5, 16", *["2, 2, 40, 16"] * 2, "5, 40"))).program
    (nest,) = program.steps
    assert nest.template.group(nest.outer[0]).constant == 3
    (call,) = compile_graph(program.graph, "cpp", Schedule(flash=False)).program.partition().delegated
    assert "scaled_dot_product_attention" in call.op


@pytest.mark.parametrize("native", [False, True])
def test_long_bfloat16_attention_stays_with_the_library_where_the_cpu_has_instructions_for_it(native):
    body = "q, k, v: return tuple(F.scaled_dot_product_attention(rows, k, v) for rows in (q, q[:, :, :1]))"
    source = problem(body, heads(*["1, 2, 128, 32"] * 3))
    program = generate(source, schedule=Schedule(native_bfloat16=native)).program
    assert len(program.steps) == 2 and len(program.partition().delegated) == native


@pytest.mark.parametrize("name", swept(*CASES))
def test_each_way_to_write_attention_stores_no_scores(name):
    generated = generate(problem(*CASES[name]), schedule=OWN)
    assert generated.program.partition().delegated == ()
    assert [type(nest.template) for nest in generated.program.nests if nest.template] == [FlashAttention]
    generated.check()
