"""The template kernels that the Triton backend has."""

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.launching import Kernel
from gpu_runner.compiler.backends.triton.templates.attention import TritonAttention
from gpu_runner.compiler.backends.triton.templates.attention_gradients import TritonKeyGradients, TritonQueryGradients
from gpu_runner.compiler.backends.triton.templates.heads import TritonHead
from gpu_runner.compiler.backends.triton.templates.helpers import FASTER, HELPERS
from gpu_runner.compiler.backends.triton.templates.matmul import TritonMatmul
from gpu_runner.compiler.ir.attention import AttentionGradients, FlashAttention
from gpu_runner.compiler.ir.heads import LinearCrossEntropy
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Matmul, MatmulPair

__all__ = ["FASTER", "HELPERS", "TEMPLATES", "template_kernel"]
TEMPLATES: tuple[type, ...] = (Matmul, MatmulPair, LinearCrossEntropy, FlashAttention, AttentionGradients)


def template_kernel(nest: Nest, schedule: Schedule, number: int) -> Kernel:
    if isinstance(nest.template, FlashAttention):
        return TritonAttention(nest, schedule, f"_attention{number}")
    if isinstance(nest.template, AttentionGradients):
        kind = TritonKeyGradients if nest.template.statistics else TritonQueryGradients
        return kind(nest, schedule, f"_attention_backward{number}")
    if isinstance(nest.template, LinearCrossEntropy):
        return TritonHead(nest, f"_cross_entropy{number}")
    return TritonMatmul(nest, schedule, f"_matmul{number}")
