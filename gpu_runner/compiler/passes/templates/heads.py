"""Replaces each call of `linear_cross_entropy` with its template kernel, since PyTorch has no such operator."""

import math
from dataclasses import replace

from gpu_runner.compiler.ir.expr import Buffer, const
from gpu_runner.compiler.ir.heads import MATRICES, VECTORS, LinearCrossEntropy
from gpu_runner.compiler.ir.index import ONE, ZERO, Index
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.ir.nest import Nest, Store
from gpu_runner.compiler.ir.templates import WIDEST_PANEL
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.fuse import ExternCall, Program

LARGEST_CHUNK = 128
"""So many rows use each weight often enough to hide its way from memory."""
CHUNKS = 3
"""Fewer rows than fill so many chunks get smaller ones."""
SMALLEST_BLOCK, STATISTICS = 48, 3
"""runtime/matmul/cross_entropy.cpp keeps this many numbers for each row and each block of so many classes."""


def with_heads(program: Program, for_gpu: bool) -> Program:
    names = Names(b.name for b in (*program.inputs, *(b for step in program.steps for b in step.writes)))
    steps = [
        _nest(step, names, for_gpu)
        if isinstance(step, ExternCall) and op_of(step.node) == "linear_cross_entropy"
        else step
        for step in program.steps
    ]
    return replace(program, steps=steps, variants=tuple(with_heads(variant, for_gpu) for variant in program.variants))


def _nest(call: ExternCall, names: Names, for_gpu: bool) -> Nest:
    args = call.args
    given = {name: args[name] for name in (*MATRICES, *VECTORS) if args[name]}
    results = dict(zip(args["results"].split(), call.writes, strict=True))
    head = LinearCrossEntropy(given, results, args["scale"], args["cap"], args["is_final"])
    if not for_gpu:
        head = _with_scratch(head, names)
    written = (*call.writes, *([head.scratch] if head.scratch else []))
    return Nest((), (), tuple(Store(buffer, ZERO, const(0, "f32")) for buffer in written), template=head)


def _with_scratch(head: LinearCrossEntropy, names: Names) -> LinearCrossEntropy:
    chunk = min(math.ceil(head.sizes[0].example / CHUNKS / WIDEST_PANEL) * WIDEST_PANEL, LARGEST_CHUNK)
    scratch = Buffer(names.new("chunk"), "float32", (scratch_floats(head.sizes, chunk),), (ONE,))
    return replace(head, chunk=chunk, scratch=scratch)


def scratch_floats(sizes: tuple[Index, ...], chunk: int) -> Index:
    """Adds up the parts of the runtime's `Scratch`, each rounded up."""
    rows, width, classes = sizes
    lines = classes + (classes // SMALLEST_BLOCK + 1) * STATISTICS + 1 + 2 * (width + WIDEST_PANEL)
    return lines * (chunk + 16) + rows
