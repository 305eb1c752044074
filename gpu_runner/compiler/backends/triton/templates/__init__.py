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
