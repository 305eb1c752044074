"""The template kernels that the Triton backend has."""

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.launching import Kernel
from gpu_runner.compiler.backends.triton.templates.matmul import TritonMatmul
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Matmul

TEMPLATES: tuple[type, ...] = (Matmul,)
HELPERS = {
    "_precision": '''def _precision():
    """Float32 matmuls use TF32 only if PyTorch's do."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"''',
}
"""Definitions that go into kernel.py if a kernel, a launch or an earlier helper names them."""


def template_kernel(nest: Nest, schedule: Schedule, number: int) -> Kernel:
    return TritonMatmul(nest, f"_matmul{number}")


FASTER = '''_winners = {}


def _faster(own, library, *sizes):
    """Times both at the first call of each size, to a power of two. With no GPU to time them, Triton's kernel wins."""
    key = own.__code__, *(size.bit_length() for size in sizes)
    if key not in _winners:
        measure = triton.runtime.driver.active.get_benchmarker()
        own_ms, library_ms = (measure(run, quantiles=(0.5, 0.2, 0.8))[0] for run in (own, library))
        _winners[key] = own_ms <= library_ms
    return own if _winners[key] else library'''
"""The definition that chooses between a library's call and its rival."""
