"""Splitting a .cu file by its text, which needs no compiler."""

import pytest

from gpu_runner.toolchains.cuda.extension.declarations import UnclearError
from gpu_runner.toolchains.cuda.extension.failures import CannotBuildError, judged
from gpu_runner.toolchains.cuda.extension.porting import ported
from gpu_runner.toolchains.cuda.extension.sides import Sides, can_precede
from gpu_runner.toolchains.cuda.extension.symbols import Signature

SOURCE = r"""#line 1
#include <torch/extension.h>
#define BOTH __host__ __device__
#define RUN(n) scale<float, (n > 2)><<<dim3(n >> 1), 32>>>(x, \
    n)
BOTH int shared_helper(int a) { return a; }  // A brace in a comment: {
template <class T = float> __device__ T device_helper(T a) { return __expf(a); }
struct __align__(8) Pair { float a; __device__ float lane() { return threadIdx.x; } };
static torch::Tensor cached;
namespace { template <class T, bool B> __global__ void __launch_bounds__(32) scale(Map<T, 2> x, int n[2], int k = 1) {
#define INSIDE 3
    x[threadIdx.x] = 0;
} }
void host_function() { puts("<<<}"); RUN(4); }
"""


def test_each_side_has_only_its_own_code_on_the_same_lines():
    sides = Sides(SOURCE)
    host = sides.host()
    device = sides.device(["void (anonymous namespace)::scale<float, true>(Map<float, 2>, int*, int)", "rescale()"])
    assert "threadIdx" not in host and "device_helper" not in host and "stage(x, n, k)" in host
    assert "scale<float, (n > 2)>(x, \\\n    n), ::fusewright::launch(dim3(n >> 1), 32)" in host
    assert "host_function" not in device and "cached" not in device and "torch/extension.h" not in device
    assert device.count("use((void*)") == 1 and "&scale<float, true>" in device
    for side in (host, device):
        lines = side[side.index("#line 1") :].split("\n")
        assert "shared_helper" in lines[5] and lines[10] == "#define INSIDE 3"


@pytest.mark.parametrize("source", ["#define K(n) __global__ void n() {}", "void f() { {", "void f() { k<<<1; }"])
def test_what_only_a_compiler_can_split_is_left_to_nvcc(source):
    with pytest.raises(UnclearError):
        Sides(source).host()


@pytest.mark.parametrize(
    ("bindings", "source", "is_safe"),
    [
        ("std::vector<torch::Tensor> f(int);\nPYBIND11_MODULE(N, m) { m.def(f); }", "void f(int) {}", True),
        ("void f(); void g();", "void f() { g(); } void g() {}", False),
        ("void f(int a = 1);", "void f(int a) {}", False),
        ("using namespace torch;", "Tensor f() {}", False),
        ("#include <cfloat>\nvoid f();", "void f() {}", False),
        ("void f() {}", "void g() { f(); }", False),
    ],
)
def test_two_files_are_compiled_as_one_only_if_that_hides_no_error(bindings, source, is_safe):
    assert can_precede(bindings, source) == is_safe


def test_a_name_is_read_alike_from_both_compilers():
    assert Signature.of("void ns::(anonymous namespace)::k<A<1>, 2>(A<1>*, int)") == ("ns::k<A<1>, 2>", "A<1>*, int")
    assert Signature.of("_INTERNAL_ab12_kernel_cu::table") == ("table", None)


@pytest.mark.parametrize(
    ("made", "is_marked"),
    [
        ("torch::zeros({n, 2})", True),
        ("torch::empty(x.sizes(), x.dtype())", True),
        ("torch::zeros({n}, x.options())", False),
        ("torch::zeros({n}, torch::kCUDA)", False),
        ("torch::zeros({n}); y = y.to(x.device())", False),
    ],
)
def test_a_tensor_is_marked_only_if_it_is_surely_on_the_cpu(made, is_marked):
    assert ("OnHost" in ported(f"auto y = {made};")) == is_marked


@pytest.mark.parametrize(
    ("message", "is_the_kernels"),
    [
        ('identifier "totl" is undefined', True),
        ("torch/invented.h: No such file or directory", True),
        ('namespace "at::cuda" has no member "invented"', True),
        ('namespace "at::cuda" has no member "canDeviceAccessPeer"', False),
        ("cutlass/cutlass.h: No such file or directory", False),
    ],
)
def test_a_failed_build_is_held_against_the_kernel_only_if_a_gpu_would_not_help(message, is_the_kernels):
    error = judged(f"kernel.cu(2): error: {message}", "#include <ATen/cuda/CUDAContext.h>\nline two", "cuda.cu")
    assert isinstance(error, CannotBuildError) != is_the_kernels and f"{message} in `line two`" in str(error)
