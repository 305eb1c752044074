"""Triton for NVIDIA's and AMD's GPUs. Each nest is one kernel over tiles of [rows, columns]."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.backends.triton.matmul import TritonProduct
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Product
from gpu_runner.packages import installed
from gpu_runner.problem.source import imports
from gpu_runner.targets import NVIDIA
from gpu_runner.toolchains.base import Rendered, Support

_HELPERS = {
    "_maximum": "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_minimum": "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_product": "return a * b",
}
_PRECISION = '''def _precision():
    """Float32 products use TF32 only if PyTorch's do."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"'''
_INDEX_TYPE = '''def _index_type(*spans):
    """32-bit offsets are faster, and are used when they leave room for a tile's overhang."""
    return tl.int32 if max(spans) < 2**30 else tl.int64'''


class Triton:
    name = "triton"
    device = "cuda"
    targets = (*NVIDIA, "gfx942")
    emulator: str | None = "triton"
    contractions: tuple[type, ...] = (Product,)
    rivals_the_library = False

    def recognises(self, source: str) -> bool:
        return imports(source, "triton")

    def toolchain(self, native: bool) -> dict[str, str]:
        advice = "It comes with PyTorch's builds for GPUs; without one, `pip install triton`."
        return installed(("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"), self.name, advice)

    def render(self, nests: Sequence[Nest], schedule: Schedule) -> Rendered:
        emitters = [
            TritonProduct(nest, f"_product{k}") if nest.contraction else TritonNest(nest, schedule, f"_nest{k}")
            for k, nest in enumerate(nests)
        ]
        kernels = [emitter.function() for emitter in emitters]
        code = "".join(kernels)
        helpers = [
            f"@triton.jit\ndef {name}(a, b):\n    {body}"
            for name, body in _HELPERS.items()
            if re.search(rf"\b{name}\b", code)
        ]
        helpers += [_PRECISION] * ("PRECISION" in code)
        needed = ["import triton", "import triton.language as tl"]
        if "libdevice." in code:
            needed.append("from triton.language.extra import libdevice")
        definitions = "\n\n\n".join([*kernels, *helpers, _INDEX_TYPE])
        return Rendered(
            tuple(needed),
            "\n" + definitions,
            [e.launch() for e in emitters],
            reports_failure=False,
            kernels=definitions,
        )

    def support(self, code: str) -> Support:
        return Support()
