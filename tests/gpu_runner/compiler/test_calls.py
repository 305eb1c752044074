"""What hand-written C++ gets from `build_cpp`: the templates, the helpers and the errors."""

import ctypes
import os
import subprocess

import pytest
import torch
import torch.nn.functional as F

from gpu_runner.compiler import load_source
from gpu_runner.compiler.backends.cpp.library import library_for
from gpu_runner.compiler.runtime.build import _compiler
from gpu_runner.settings import SHARED_HEADERS
from gpu_runner.toolchains import DSLS
from tests.support.compiling import FLAGS

sweep = pytest.mark.sweep


def built(code):
    code = f"using namespace fw;\n{code}"
    support = DSLS["cpp"].support(f"build_cpp {code}")
    return load_source("\n".join([*support.imports, "import torch", support.definitions])).build_cpp(code)


def call(function, *given):
    function(*(ctypes.c_int64(each.data_ptr() if torch.is_tensor(each) else each) for each in given))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def agree(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


# Each epilogue adds to zeros, which shows a vector that is finished twice.
MATMUL = """
constexpr int MR = 6;  // The templates have one too.
struct Matrix {};
extern "C" void matmul(const float* a, const bf16* b, float* out,
                       int64_t matrices, int64_t m, int64_t k, int64_t n, int64_t own) {
    const auto add = [=](int64_t matrix, int64_t row, int64_t column, vf total, auto lanes) {
        float* const to = out + (matrix * m + row) * n + column;
        store(to, load(to, lanes) + total * float(MR / 6), lanes);
    };
    if (!own) return fw::matmul({m, k, n, matrices}, {a, k, 1, m * k}, {b, 1, k}, 3, add);
    #pragma omp parallel for num_threads(3)
    for (int64_t at = 0; at < matrices; ++at)
        fw::matmul({m, k, n}, {a + at * m * k, k, 1}, {b, 1, k}, 1, [=](int64_t, auto... rest) { add(at, rest...); });
}
"""


@sweep
def test_a_matmul_is_right_from_a_team_or_from_each_thread():
    function = built(MATMUL).matmul
    for m, k, n in [(1, 1, 1), (7, 19, 37), (1, 3000, 5), (130, 1100, 70), (0, 4, 4), (3, 0, 9)]:
        for own in (0, 1):
            a, b, out = torch.randn(4, m, k), torch.randn(n, k).bfloat16(), torch.zeros(4, m, n)
            call(function, a, b, out, 4, m, k, n, own)
            agree(out, a @ b.float().t())


CONVOLUTION = """
extern "C" void convolution(const float* x, const float* w, float* out, int64_t rank, int64_t plane,
                            const int64_t* s) {
    const auto add = [=](int64_t sample, int64_t channel, int64_t position, vf total, auto lanes) {
        float* const to = out + (sample * s[2] + channel) * plane + position;
        store(to, load(to, lanes) + total, lanes);
    };
    const auto with = [=](auto... sizes) {
        fw::convolution({s[0], s[1], s[2], s[3], s[4] != 0, true},
                        {{sizes, s[5], s[6], s[7], s[8], s[9]}...}, x, w, 2, add);
    };
    rank == 1 ? with(s[10]) : rank == 2 ? with(s[10], s[11]) : with(s[10], s[11], s[12]);
}
"""


@sweep
def test_a_convolution_is_right_for_every_rank_and_setting():
    function = built(CONVOLUTION).convolution
    for sizes in [(41,), (18, 23), (7, 6, 11)]:
        for groups, transposed, *window in [
            (1, 0, 3, 1, 1, 1, 0),
            (2, 0, 3, 2, 2, 2, 0),
            (2, 1, 4, 2, 1, 1, 1),
            (1, 0, 1, 1, 0, 1, 0),
        ]:
            (taps, *settings), rank = window, len(sizes)
            stride, padding, dilation, extra = ([number] * rank for number in settings)
            x = torch.randn(2, 16, *sizes)
            w = torch.randn(*((16, 10 // groups) if transposed else (10, 16 // groups)), *[taps] * rank)
            expected = torch.convolution(x, w, None, stride, padding, dilation, bool(transposed), extra, groups)
            out, numbers = torch.zeros_like(expected), torch.tensor([2, 16, 10, groups, transposed, *window, *sizes])
            call(function, x, w, out, rank, out[0, 0].numel(), numbers)
            agree(out, expected)


ATTENTION = """
extern "C" void attention(const float* q, const float* k, const float* v, const float* bias, float* out,
                          int64_t rows, int64_t keys, int64_t causal) {
    const auto add = [=](int64_t sample, int64_t head, int64_t row, int64_t channel, vf total, auto lanes) {
        float* const to = out + ((sample * 4 + head) * rows + row) * 11 + channel;
        store(to, load(to, lanes) + total, lanes);
    };
    const auto with = [=](auto... logit) {
        fw::attention({2, 4, 2, rows, keys, 20, 11, 0.3f, causal != 0}, {q, rows * 80, 20, 80},
                      {k, keys * 40, keys * 20, 20}, {v, keys * 22, keys * 11, 11}, 2, add, logit...);
    };
    if (!bias) return with();
    with([=](int64_t, int64_t head, int64_t row, int64_t key, vf score, auto lanes) {
        return score + load(bias + (head * rows + row) * keys + key, lanes);
    });
}
"""


@sweep
def test_attention_is_right_with_shared_heads_a_bias_and_a_causal_mask():
    function = built(ATTENTION).attention
    for rows, keys in [(1, 700), (3, 5), (77, 77), (40, 600)]:
        q, k, v = torch.randn(2, rows, 4, 20), torch.randn(2, 2, keys, 20), torch.randn(2, 2, keys, 11)
        for causal, bias in [(causal, bias) for causal in (0, 1) for bias in (0, torch.randn(4, rows, keys))]:
            mask = torch.full((rows, keys), -torch.inf if causal else 0.0).triu(1) + bias
            call(function, q, k, v, bias, out := torch.zeros(2, 4, rows, 11), rows, keys, causal)
            agree(out, F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, scale=0.3, enable_gqa=True))


LANES = """
extern "C" int width() { return W; }
extern "C" void lanes(float* tile, float* out) {
    vf rows[W];
    for (int r = 0; r < W; ++r) rows[r] = load(tile + r * W, W);
    out[0] = fw::across<Max>(rows[0]), out[1] = fw::lane_bits(rows[0] > 0.0f);
    store(out + 2, fw::permute(rows[0], W - 1 - iota()), W);
    fw::transpose(rows);
    for (int r = 0; r < W; ++r) store(tile + r * W, rows[r], W);
}
"""


def test_the_helpers_across_lanes_are_right():
    width = (library := built(LANES)).width()
    tile, out = torch.randn(width, width), torch.empty(width + 2)
    call(library.lanes, turned := tile.clone(), out)
    bits = sum(1 << lane for lane in range(width) if tile[0, lane] > 0)
    assert out.tolist() == [tile[0].max(), bits, *tile[0].flip(0)] and turned.equal(tile.t())


@sweep
@pytest.mark.parametrize("command", [["g++", "-march=skylake-avx512"], ["g++"], ["clang++", "-march=haswell"]])
@pytest.mark.needs("g++", "clang++")
def test_the_calls_compile_for_other_processors_and_with_clang(command):
    code = "using namespace fw;" + MATMUL + CONVOLUTION + ATTENTION + LANES
    text = "\n".join([*library_for(code), code])
    subprocess.run([*command, *FLAGS, "-fsyntax-only", "-x", "c++", "-"], input=text, text=True, check=True)


def test_only_a_template_that_is_named_is_built_in():
    assert "Gemm" not in "".join(library_for("void matmul() {}  // Unlike fw::matmul."))
    library = library_for(MATMUL)
    assert "void multiply(" in library.arithmetic and "flash" not in "".join(library)
    assert library_for(f"{MATMUL} verfinv")[:2] == library[:2]  # So an edit does not compile the template again.


@pytest.mark.parametrize("compiler", ["c++", pytest.param("clang++", marks=[sweep, pytest.mark.needs("clang++")])])
@pytest.mark.parametrize(
    "line",
    [
        "store(out, vexp(1.0f), W);",
        "out[0] = vabs(out);",  # The error is inside the helper.
        "for_lanes<1>(0, 9, [&](int64_t j, auto lanes) { out[j] = 0; });",
        "[]() -> int { }();",
    ],
)
def test_an_error_quotes_the_line_of_the_code_that_caused_it(monkeypatch, compiler, line):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(RuntimeError, match="the C\\+\\+ does not compile: ") as raised:
        built(f'extern "C" void f(float* out) {{\n    out[1] = 0;\n    {line}\n}}')
    assert f"in `{line}`" in str(raised.value)


def test_a_prepared_cache_offers_the_compiler_precompiled_intrinsics(tmp_path):
    if "clang" in DSLS["cpp"].toolchain(True)["compiler"] or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("only GCC precompiles the intrinsics")
    DSLS["cpp"].prepare("", os.path.join(os.environ["FUSEWRIGHT_CACHE"], "test-headers"), str(tmp_path))
    command, environment = [*_compiler(), "-fPIC", "-H", "-fsyntax-only", "-x", "c++", "-"], dict(os.environ)
    environment["CPATH"] = str(tmp_path / SHARED_HEADERS)
    done = subprocess.run(
        command, input=library_for("").shared, env=environment, capture_output=True, text=True, check=True
    )
    assert done.stderr.startswith(f"! {tmp_path}")  # That is how -H marks a precompiled header that is used.
