"""Triton for CUDA devices. Each nest is one kernel over tiles of [rows, columns]."""

from collections.abc import Sequence
from importlib import metadata

from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import UndecidedError
from gpu_runner.codegen.nest import Nest
from gpu_runner.dsls.base import Rendered, Support
from gpu_runner.dsls.triton.loops import TritonNest

_HELPERS = {
    "_maximum": "return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_minimum": "return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "_product": "return a * b",
}
_INDEX_TYPE = '''def _index_type(*spans):
    """32-bit offsets are faster, and are used when they leave room for a tile's overhang."""
    return tl.int32 if max(spans) < 2**30 else tl.int64'''


class Triton:
    name = "triton"
    device = "cuda"
    interpreted_module: str | None = "triton"

    def toolchain(self) -> dict[str, str]:
        try:
            return {"triton": metadata.version("triton")}
        except metadata.PackageNotFoundError:
            raise UndecidedError("Triton is not installed. It comes with PyTorch's CUDA builds for Linux.") from None

    def render(self, nests: Sequence[Nest], schedule: Schedule) -> Rendered:
        emitters = [TritonNest(nest, schedule, f"_nest{k}") for k, nest in enumerate(nests)]
        kernels = [emitter.function() for emitter in emitters]
        code = "".join(kernels)
        helpers = [f"@triton.jit\ndef {name}(a, b):\n    {body}" for name, body in _HELPERS.items() if name in code]
        imports = ["import triton", "import triton.language as tl"]
        if "libdevice." in code:
            imports.append("from triton.language.extra import libdevice")
        definitions = "\n\n\n".join([*kernels, *helpers, _INDEX_TYPE])
        return Rendered(
            tuple(imports),
            "\n" + definitions,
            [e.launch() for e in emitters],
            reports_failure=False,
            kernels=definitions,
        )

    def support(self, code: str) -> Support:
        return Support()
