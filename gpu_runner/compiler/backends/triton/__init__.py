"""The Triton backend. Each nest is one kernel over tiles of [rows, columns]."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend, Rendered
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.backends.triton.matmul import TritonMatmul
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Matmul

_HELPERS = {
    "_maximum": "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_minimum": "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_product": "return a * b",
}
_PRECISION = '''def _precision():
    """Float32 matmuls use TF32 only if PyTorch's do."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"'''
_INDEX_TYPE = '''def _index_type(*spans):
    """32-bit offsets are faster, and are used when they leave room for a tile's masked tail."""
    return tl.int32 if max(spans) < 2**30 else tl.int64'''


def render(nests: Sequence[Nest], schedule: Schedule) -> Rendered:
    emitters = [
        TritonMatmul(nest, f"_matmul{k}") if nest.template else TritonNest(nest, schedule, f"_nest{k}")
        for k, nest in enumerate(nests)
    ]
    functions = [emitter.function() for emitter in emitters]
    code, imports = "".join(functions), ["import triton", "import triton.language as tl"]
    for name, body in _HELPERS.items():
        if re.search(rf"\b{name}\b", code):
            functions.append(f"@triton.jit\ndef {name}(a, b):\n    {body}")
    if "PRECISION" in code:
        functions.append(_PRECISION)
    if any("libdevice." in function for function in functions):
        imports.append("from triton.language.extra import libdevice")
    definitions, launches = "\n\n\n".join([*functions, _INDEX_TYPE]), [emitter.launch() for emitter in emitters]
    return Rendered(tuple(imports), "\n" + definitions, launches, reports_failure=False, kernels=definitions)


TRITON = Backend(render, templates=(Matmul,), rivals_the_library=False)
