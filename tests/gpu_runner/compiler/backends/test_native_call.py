"""Consecutive C++ kernels are one native call, and equal ones are printed once."""

import re

from gpu_runner.compiler.backends.sharing import digest_of, with_plain_names
from tests.support.generating import generate, problem


def test_layers_share_their_kernels_and_one_call_runs_them_all():
    layer = "x = x.softmax(1).cumsum(0)"
    generated = generate(problem(f"x: {'; '.join([layer] * 4)}; return x", "torch.randn(150, 150)"))
    kernels = re.findall(r'extern "C" int nest\d+', generated.source)
    assert len(kernels) < len(generated.program.nests) - 2
    assert generated.source.count("_lib.run") == generated.source.count("#pragma omp parallel") == 1
    assert generated.source.count("torch.empty") == 2  # The result, and the arena.
    generated.check(["normal"])


def test_independent_kernels_have_no_barrier_between_them():
    generated = generate(problem("x, y: return x.sum(1), y.cumsum(1)", "torch.randn(90, 300), torch.randn(70, 200)"))
    assert len(generated.program.nests) == 2 and "omp barrier" not in generated.source


def test_only_the_names_of_tensors_are_ignored():
    assert digest_of("a_v0 = tl.load(a, mask=m)", ["a"]) == digest_of("b_v0 = tl.load(b, mask=m)", ["b"])
    assert digest_of("tl.exp(exp)", ["exp"]) != digest_of("tl.log(log)", ["log"])
    assert digest_of("a - b", ["a", "b"]) != digest_of("b - a", ["a", "b"])
    assert with_plain_names("add_7 + add_12_v0", ["add_7", "add_12"]) == "add + add_2_v0"
