"""Replaces extern matmuls and convolutions with template kernels."""

from collections.abc import Collection
from dataclasses import replace

from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.passes.fuse import Program
from gpu_runner.compiler.passes.templates.convolution import with_convolutions
from gpu_runner.compiler.passes.templates.matmul import with_matmuls
from gpu_runner.compiler.passes.templates.neighbours import with_neighbours_merged


def with_templates(program: Program, kinds: Collection[type], alone: bool, native_bfloat16: bool) -> Program:
    """Uses the template `kinds` where there is an epilogue to fuse. With `alone`, it uses them everywhere."""
    results = program.results
    steps = with_convolutions(program.steps, results, kinds, alone)
    names = Names(b.name for b in (*program.inputs, *(b for step in steps for b in step.writes)))
    steps = with_matmuls(steps, results, names, kinds, alone, native_bfloat16)
    steps = with_neighbours_merged(steps, results, kinds)
    variants = tuple(with_templates(variant, kinds, alone, native_bfloat16) for variant in program.variants)
    return replace(program, steps=steps, variants=variants)
