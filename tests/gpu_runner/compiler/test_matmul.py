"""The CPU's matmul: each of its methods, packed weights, and what is merged into it."""

import ctypes

import pytest
import torch

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import RUNTIME
from gpu_runner.compiler.backends.cpp import helpers_for
from gpu_runner.compiler.ir.templates import SPARE_FLOATS
from gpu_runner.compiler.runtime.build import _build
from tests.support.generating import generate, problem

FILES = ("tiles.h", *(f"matmul/{name}" for name in ("product.h", "blocks.h", "blocks.cpp", "packed.cpp", "plain.cpp")))
ENTRY = """
extern "C" void run(const Gemm::Product* given, float* const* packed, float* out, int threads) {
#pragma omp parallel num_threads(threads)
    {
        Gemm::Product p = *given;
        const auto finish = [=](int64_t matrix, int64_t row, int64_t begin, int64_t end, const float* values) {
            for (int r = 0; r < p.rights && (!p.whole_rows || end - begin == p.n); ++r)
                for (int64_t col = begin; col < end; ++col)
                    out[((r * p.matrices + matrix) * p.m + row) * p.n + col] +=
                        values[r * Gemm::spacing(end - begin) + col - begin];
        };
        for (int r = 0; r < p.rights && packed; ++r) {
            Gemm::pack(p.right[r], p.depth, p.n, packed[r]);
#pragma omp barrier
            p.right[r] = Gemm::packed(packed[r]);
        }
        (packed ? Gemm::multiply_packed : Gemm::multiply)(p, finish);
    }
}
"""
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = {
    "linear": lambda w: w.mT.contiguous().mT,
    "conv1d": lambda w: w,
    "strided": lambda w: torch.stack([w, w], -1)[..., 0],
}


@pytest.fixture(scope="module")
def multiply():
    """Calls the runtime directly, so that one build serves every size. It adds to zeros, to show a repeated piece."""
    code = "\n".join([*((RUNTIME / name).read_text() for name in FILES), ENTRY])
    library = _build(f"{helpers_for(code)}\n{code}")

    def factor(matrices):
        return [matrices.data_ptr(), DTYPES.index(matrices.dtype), *matrices.stride()]

    def call(left, rights, packs=False, threads=1, whole_rows=False):
        (matrices, m, depth), n = left.shape, rights[0].shape[2]
        fields = [matrices, m, depth, n, *factor(left), len(rights), *(x for w in (rights * 3)[:3] for x in factor(w))]
        product, out = torch.tensor([*fields, whole_rows, 0]), torch.zeros(len(rights), matrices, m, n)
        floats = SPARE_FLOATS + -(-depth // 4) * -(-n // 32) * 32 * rights[0].itemsize
        packed = [torch.full([floats], torch.nan) for _ in rights]
        addresses = torch.tensor([buffer.data_ptr() for buffer in packed])
        pointers = product.data_ptr(), addresses.data_ptr() if packs else None, out.data_ptr()
        library.run(*map(ctypes.c_void_p, pointers), threads)
        assert not packs or all(0 < buffer.view(torch.int64)[0] <= buffer.nbytes for buffer in packed)
        return out, packed

    return call


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_element_is_computed_once_at_any_size(multiply, layout, packs):
    sizes = [(m, 37, 45) for m in (0, 1, 2, 3, 4, 5, 6, 7, 9, 11, 16, 17, 31, 48, 49)]
    sizes += [(1, 4101, 33), (13, 1030, 70), (270, 70, 3), (75, 1100, 130), (8, 2, 4200), (301, 190, 801)]
    for turn, (m, depth, n) in enumerate(sizes):
        for dtype in DTYPES:
            matrices, rights = 1 + turn % 2, 1 + turn % 3
            left = whole_numbers(matrices, m, depth, dtype=dtype)
            left = left.mT.contiguous().mT if turn % 4 == 3 else left
            # Beyond 2,048 a whole number is neither a bfloat16 nor a float16.
            odd = 2049 * (dtype == torch.float32) * (torch.arange(depth) == 1)[:, None]
            given = whole_numbers(rights, 1 if packs else matrices, depth, n) + odd
            weights = [LAYOUTS[layout](w.to(dtype)) for w in given]
            out, _ = multiply(left, weights, packs, threads=1 + (turn + DTYPES.index(dtype)) % 3)
            assert torch.equal(out, left.float() @ given), (m, depth, n, dtype)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_weights_gradient_is_right_at_any_size(multiply, threads):
    sizes = [(49, 5, 17), (54, 200, 32), (131, 401, 45), (1100, 37, 300), (60, 70, 1), (850, 300, 8), (77, 33, 16)]
    for m, depth, n in [*sizes, (8, 300, 600), (50, 32771, 20), (3, 70001, 5)]:
        for dtype in DTYPES[:2]:
            left, right = whole_numbers(2, depth, m, dtype=dtype).mT, whole_numbers(2, depth, n, dtype=dtype)
            out, _ = multiply(left, [right], threads=threads)
            assert torch.equal(out[0], left.float() @ right.float()), (m, depth, n, dtype)


@pytest.mark.parametrize("layout", ["linear", "conv1d"])
def test_a_sum_of_a_million_terms_stays_accurate(multiply, layout):
    left, right = torch.full([1, 2, 2**20], 0.1), torch.ones(1, 2**20, 3)
    out, _ = multiply(left, [LAYOUTS[layout](right)])
    torch.testing.assert_close(out[0].double(), left.double() @ right.double(), rtol=5e-5, atol=0)


@pytest.mark.parametrize(("m", "threads"), [(1, 2), (40, 3), (200, 2), (1201, 2), (50, 1)])
@pytest.mark.parametrize("packs", [False, True])
def test_whole_rows_reach_the_epilogue_however_few_they_are(multiply, m, threads, packs):
    left, right = whole_numbers(1, m, 20), whole_numbers(1, 20, 900)
    assert torch.equal(multiply(left, [right], packs, threads, whole_rows=True)[0][0], left @ right)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("last", [None, 1 + 2**-20, torch.inf])
def test_a_weight_is_stored_narrow_only_if_every_element_is_exact(multiply, dtype, last):
    weight = torch.randn(1, 150, 128, generator=torch.Generator().manual_seed(0)).to(dtype).float()
    weight[0, -1, -1] = last or 0
    out, (packed,) = multiply(torch.eye(150)[None], [weight], packs=True, threads=2)
    torch.testing.assert_close(out[0], torch.eye(150) @ weight, rtol=0, atol=0, equal_nan=True)
    used, itemsize = packed.view(torch.int64)[0], 4 if dtype == torch.float32 or last == 1 + 2**-20 else 2
    assert 0 < used - 152 * 128 * itemsize <= 4 * SPARE_FLOATS and packed[used // 4 :].isnan().all()


BLOCK = problem(
    "x: h = x + self.o(x); n = self.norm(h); q, k, v = self.q(n), self.k(n), self.v(n); "
    "return h, q, k, v, F.silu(self.gate(x)) * self.up(x), F.glu(self.both(h))",
    "torch.randn(541, 24)",
    "self.o, self.norm, self.both = nn.Linear(24, 24), nn.LayerNorm(24), nn.Linear(24, 38); "
    "self.q, self.k, self.v, self.gate, self.up = (nn.Linear(24, n) for n in (21, 21, 21, 70, 70))",
)


@pytest.mark.parametrize("holds", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_siblings_gates_and_norms_are_merged_into_matmuls(holds):
    generated = generate(BLOCK, schedule=Schedule(products=True, holds=holds))
    templates = [step.template for step in generated.program.steps[generated.program.frozen :]]
    assert sorted(len(getattr(template, "matmuls", ())) for template in templates) == [0, 2, 2, 3]
    assert type(templates[0]).__name__ == "MatmulRows" and generated.program.frozen == 8 * holds
    generated.check(("own inputs", "random parameters", "NaNs", "infinities"))


@pytest.mark.parametrize("native", [False, True])
def test_large_bfloat16_matmuls_stay_with_the_library_where_the_cpu_has_instructions_for_them(native):
    source = problem(
        "x: return self.l(x), self.l(x[:1])",
        "torch.randn(64, 128).bfloat16()",
        "self.l = nn.Linear(128, 128).bfloat16()",
    )
    program = generate(source, schedule=Schedule(products=True, native_bfloat16=native)).program
    assert len(program.steps) == 2 and len(program.partition().delegated) == native
