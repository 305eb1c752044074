"""A deep graph costs the same for each layer: in buffers read, in kernels, and in the compiler's own work."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gpu_runner.compiler.ir import expr, lazy
from gpu_runner.compiler.passes.fusion import grouping
from gpu_runner.compiler.passes.memory import phases_of, plan_memory
from tests.gpu_runner.compiler.passes.tracing import compiled, traced
from tests.support.sweeps import swept

ROWS, WIDTH, HEADS = 24, 128, 4
DEPTHS = (3, 5, 7)


def rms_norm(h):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


def decoder(depth, tokens, table, *weights):
    """Pre-norm, with an embedding and rotary positions that every layer uses."""
    angles = torch.arange(ROWS)[:, None, None] * table[0, : WIDTH // HEADS]
    h, cos, sin = F.embedding(tokens, table), angles.cos(), angles.sin()
    for first, second in zip(weights[::2], weights[1::2], strict=True):
        q = (rms_norm(h) @ first).view(1, ROWS, HEADS, -1)
        a, b = q.chunk(2, -1)
        h = h + (q * cos + torch.cat([-b, a], -1) * sin).flatten(2) @ second
    return [rms_norm(h) @ table.T]


def encoder(depth, tokens, table, *weights):
    """Post-norm, where each norm reads all the earlier ones unless they are stored."""
    h = F.layer_norm(F.embedding(tokens, table), [WIDTH])
    for first, second in zip(weights[::2], weights[1::2], strict=True):
        h = F.layer_norm(h + F.gelu(h @ first) @ second, [WIDTH])
    return [h]


def scans(depth, tokens, table, *weights):
    """No matmul cuts this one."""
    h = table * 2
    for first in weights[::2]:
        h = h + (rms_norm(h) * first[0]).cumsum(0)
    return [h]


def norms(depth, tokens, table, *weights):
    """Nothing cuts this one."""
    h = table
    for first in weights[::2]:
        h = F.layer_norm(F.layer_norm(h + h.tanh() * first[0], [WIDTH]) + first[1], [WIDTH])
    return [h]


@functools.cache
def graph_of(model, depth):
    weights = [torch.empty(WIDTH, WIDTH) for _ in range(2 * depth)]
    return traced(lambda *inputs: model(depth, *inputs), torch.zeros(1, ROWS).long(), torch.empty(500, WIDTH), *weights)


@functools.cache
def counted(model, depth, dsl):
    """Returns the compiled graph, how many nests were built for it, and how many elements were asked for."""
    graph = graph_of(model, depth)
    with (
        mock.patch.object(grouping, "build_nest", wraps=grouping.build_nest) as build,
        mock.patch.object(lazy, "load", wraps=expr.load) as load,
    ):
        return compiled(graph, dsl), build.call_count, load.call_count


def work_of(model, depth, dsl):
    result, builds, loads = counted(model, depth, dsl)
    return sum(len(step.reads) for step in result.program.steps), len(result.program.steps), builds, loads


@pytest.mark.parametrize("model", [decoder, encoder])
@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_each_layer_adds_the_same_work(model, dsl):
    for few, more, most in zip(*(work_of(model, depth, dsl) for depth in DEPTHS), strict=True):
        assert most - more <= more - few


@pytest.mark.parametrize("model", swept(scans, norms))
@pytest.mark.parametrize("dsl", ["cpp", "triton"])
def test_work_is_linear_with_no_matmul_to_cut_the_graph(model, dsl):
    """These store their stream only every few layers, so only the average is steady."""
    for few, more in zip(work_of(model, 8, dsl), work_of(model, 16, dsl), strict=True):
        assert more <= 2.5 * few


@pytest.mark.parametrize("model", [decoder, encoder])
def test_more_layers_need_no_more_kernels_and_no_larger_arena(model):
    kernels, arenas = set(), set()
    for depth in DEPTHS:
        result = counted(model, depth, "cpp")[0]
        kernels.add(len({result.identify(nest) for nest in result.program.nests}))
        arenas.add(plan_memory(phases_of(result.program.nests), []).arena_bytes.example)
    assert len(kernels) == len(arenas) == 1


def test_what_every_layer_uses_is_computed_once():
    nests = counted(decoder, 5, "cpp")[0].program.nests
    for op in ("cos", "sin", "bounds_check"):
        assert sum(any(node.op == op for node in nest.nodes) for nest in nests) == 1


@pytest.mark.parametrize("model", [decoder, encoder])
def test_a_residual_is_added_by_the_matmul_on_a_cpu(model):
    norms = [nest for nest in counted(model, 5, "cpp")[0].program.nests[1:] if len(nest.inner_loops) > 1]
    assert len(norms) >= 5 and all(len(nest.reads) == len(nest.writes) == 1 for nest in norms if not nest.can_fail)


def test_a_residual_is_stored_by_the_norm_on_a_gpu():
    nests = counted(decoder, 5, "triton")[0].program.nests
    assert sum(len(nest.inner_loops) > 1 and len(nest.writes) == 2 for nest in nests) >= 4
