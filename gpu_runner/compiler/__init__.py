"""The compiler, as a library: a graph goes in, and a module comes out. It needs no agent, sandbox or benchmark.

    graph = capture(model, inputs, "cpu")  # From frontend.capture.
    compiled = compile_graph(graph, "cpp")
    compiled.source  # The text of kernel.py.
    compiled.load()  # That text as a module, whose `ModelNew` runs the kernels.

frontend/ exports a module as a graph of ATen operators. lowering/ turns those into the lazy tensors of ir/, passes/
fuses them into loop nests, and backends/ prints the nests. tuning/ lists the schedules that are worth measuring, and
runtime/ holds the code that a kernel carries with it. Only frontend/ and runtime/ import torch.
"""

from gpu_runner.compiler.pipeline import BACKENDS, CompiledGraph, compile_graph, load_source

__all__ = ["BACKENDS", "CompiledGraph", "compile_graph", "load_source"]
