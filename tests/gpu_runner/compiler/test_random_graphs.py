"""Generated kernels agree with PyTorch on random small graphs and awkward shapes."""

import pytest

from tests.gpu_runner.compiler.random_graphs import random_problem
from tests.support.generating import SCHEDULES, generate
from tests.support.sweeps import sampled

SETS = ("own inputs", "normal", "negative")


def lowered(source, dsl, schedule):
    """A kernel that left its operators to PyTorch would agree with PyTorch, and prove nothing."""
    generated = generate(source, dsl, schedule)
    assert generated.program.nests and generated.program.partition().delegated == ()
    return generated


@pytest.mark.parametrize("seed", sampled(range(36), 9))
def test_cpp_in_float32(seed):
    lowered(random_problem(seed), "cpp", SCHEDULES[seed % 3]).check(SETS)


@pytest.mark.parametrize("seed", sampled(range(100, 109), 3))
def test_cpp_in_bfloat16(seed):
    lowered(random_problem(seed, "bfloat16", steps=4), "cpp", SCHEDULES[seed % 3]).check(SETS)


@pytest.mark.toolchains
@pytest.mark.needs("triton")
@pytest.mark.parametrize("seed", sampled(range(200, 212), 4))
def test_triton_in_the_interpreter_and_the_compiler(seed):
    from tests.support.triton_on_cpu import compiled_for_sm_90, interpreted

    generated = lowered(random_problem(seed, steps=6), "triton", SCHEDULES[seed % 3])
    assert 0 < len(compiled_for_sm_90(generated)) <= len(generated.program.nests)
    with interpreted(generated) as model:
        generated.check(SETS[:1], model)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(300, 318))
def test_triton_on_a_gpu(seed):
    source = random_problem(seed) if seed % 6 else random_problem(seed, "bfloat16", steps=4)
    generated = generate(source, "triton", SCHEDULES[seed % 3], "cuda")
    assert generated.program.nests
    generated.check(SETS)
