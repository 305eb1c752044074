"""The Triton backend. Each nest is one kernel over tiles of [rows, columns]."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend, Rendered
from gpu_runner.compiler.backends.triton import helpers, templates
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.ir.nest import Nest

_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor",
}


def render(nests: Sequence[Nest], schedule: Schedule) -> Rendered:
    kernels = [
        templates.template_kernel(nest, schedule, k) if nest.template else TritonNest(nest, schedule, f"_nest{k}")
        for k, nest in enumerate(nests)
    ]
    functions, launches = [kernel.function() for kernel in kernels], [kernel.launch() for kernel in kernels]
    needed: list[str] = []
    for name, definition in (templates.HELPERS | helpers.HELPERS).items():
        if re.search(rf"\b{name}\b", "\n".join([*functions, *launches, *needed])):
            needed.append(definition)
    definitions = "\n\n\n".join([*needed, *functions])
    imports = ["import triton", "import triton.language as tl"]
    imports += [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\b", "".join([definitions, *launches]))]
    return Rendered(tuple(imports), "\n" + definitions, launches, reports_failure=False, kernels=definitions)


TRITON = Backend(render, templates=templates.TEMPLATES, rivals_the_library=False)
