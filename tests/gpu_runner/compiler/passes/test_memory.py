"""No two buffers that are in use together overlap, at any size, and the arena stays near what is in use."""

import itertools
import random

import pytest

from gpu_runner.compiler.ir.expr import BYTES, Buffer, const, load
from gpu_runner.compiler.ir.index import ONE, ZERO, Sym, of, print_index
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.passes.memory import ALIGNMENT, ARENA, phases_of, plan_memory
from tests.support.generating import generate, problem

A, B, C = of(Sym("a", 5)), of(Sym("b", 5)), of(Sym("c", 40))
SIZES = [of(3), of(100), of(4096), A * 16, A * 7 + 3, B * 64, A * B, (C + 1) // 2 * 48, C * C, A * C * 32]


def step(name, size, reads, dtype="float32"):
    value = sum((load(buffer, ZERO) for buffer in reads), const(1, "f32"))
    return Nest((), (), (Store(Buffer(name, dtype, (size,), (ONE,)), ZERO, value),))


def random_nests(seed):
    draw, nests = random.Random(seed), []
    for k in range(40):
        earlier = [nest.writes[0] for nest in (nests if draw.random() < 0.2 else nests[-3:])]
        reads = draw.sample(earlier, min(len(earlier), draw.randint(0, 2)))
        nests.append(step(f"t{k}_", draw.choice(SIZES), reads, draw.choice(["float32", "bfloat16"])))
    return nests


def value_of(index, sizes):
    return eval(print_index(index), dict(sizes))


@pytest.mark.parametrize("seed", range(12))
def test_buffers_in_use_together_never_overlap(seed):
    nests = random_nests(seed)
    nests.append(step("result", SIZES[-1] * 3 + 9000, nests[-1].writes))
    phases, kept = phases_of(nests), {"result", "t7_"}
    places, arena_bytes = plan_memory(phases, kept)
    buffers = {nest.writes[0].name: nest.writes[0] for nest in nests}
    used = {
        name: [k for k, p in enumerate(phases) for n in p if b in (*n.reads, *n.writes)] for name, b in buffers.items()
    }
    assert set(places) == set(buffers) - kept
    for sizes in (
        {"a": 5, "b": 5, "c": 40},
        {"a": 1, "b": 1, "c": 1},
        {"a": 900, "b": 2, "c": 3},
        {"a": 2, "b": 77, "c": 301},
    ):
        length = {name: value_of(b.span, sizes) * BYTES[b.dtype] for name, b in buffers.items()}
        start = {name: value_of(place.start, sizes) for name, place in places.items()}
        for name, (base, _) in places.items():
            assert start[name] % ALIGNMENT == 0
            assert start[name] + length[name] <= (value_of(arena_bytes, sizes) if base == ARENA else length[base])
            assert base == ARENA or max(used[name]) < min(used[base])
        for x, y in itertools.combinations(places, 2):
            if places[x].base == places[y].base and min(used[y]) <= max(used[x]) and min(used[x]) <= max(used[y]):
                assert start[x] + length[x] <= start[y] or start[y] + length[y] <= start[x]


@pytest.mark.parametrize("seed", range(12))
def test_the_arena_is_little_more_than_what_is_in_use_at_once(seed):
    phases = phases_of(random_nests(seed))
    used = [{buffer for nest in phase for buffer in (*nest.reads, *nest.writes)} for phase in phases]
    live = [set().union(*used[: k + 1]) & set().union(*used[k:]) for k in range(len(used))]
    peak = max(sum(buffer.example_bytes for buffer in buffers) for buffers in live)
    assert peak <= plan_memory(phases, []).arena_bytes.example <= 1.25 * peak


def test_no_nest_shares_a_phase_with_one_that_it_reads():
    for phase in phases_of(random_nests(0)):
        assert not {b for nest in phase for b in nest.reads} & {b for nest in phase for b in nest.writes}


def test_layers_with_a_symbol_each_share_their_memory():
    nests = [step("h0_", of(64), [])]
    for k in range(30):
        scores = step(f"scores{k}_", of(Sym(f"size{k}", 20)) * 16, nests[-1].writes)
        nests += [scores, step(f"h{k + 1}_", of(64), [*scores.writes, *nests[-1].writes])]
    arena_bytes = plan_memory(phases_of(nests), []).arena_bytes
    assert value_of(arena_bytes, {f"size{k}": 1000 + k for k in range(30)}) == 1029 * 64 + 2 * 256


def test_a_kernel_computes_the_larger_of_two_sizes():
    body = "x: a = x.cumsum(0); b = (a.sum(0) * torch.ones(6, 1)).cumsum(0); "
    body += "return (a + b.sum(0)).cumsum(0).cumsum(1).flip(0)"
    generated = generate(problem(body, "torch.randn(5, 32)"))
    assert "max(" in print_index(plan_memory(phases_of(generated.program.nests), []).arena_bytes)
    generated.check(["normal"])
