"""The Triton backend. Each nest is one kernel over tiles of [rows, columns]."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend, Rendered
from gpu_runner.compiler.backends.triton import helpers, templates
from gpu_runner.compiler.backends.triton.combining import CombinedNests, launch_groups
from gpu_runner.compiler.backends.triton.launching import Kernel
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.ir.nest import Nest

_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor",
}


def render(runs: Sequence[Sequence[Nest]], schedule: Schedule) -> Rendered:
    functions: list[str] = []
    launches: list[str] = []
    for k, group in enumerate(group for run in runs for group in launch_groups(run, schedule)):
        kernel = _kernel(group, schedule, k)
        functions.append(kernel.function())
        launches += [*[""] * (len(group) - 1), kernel.launch()]
    has_rival = any(nest.template and nest.template.is_rival for run in runs for nest in run)
    needed = [templates.FASTER] if has_rival else []
    for name, definition in (templates.HELPERS | helpers.HELPERS).items():
        if re.search(rf"\b{name}\b", "\n".join([*functions, *launches, *needed])):
            needed.append(definition)
    definitions = "\n\n\n".join([*needed, *functions])
    imports = ["import triton", "import triton.language as tl"]
    imports += [line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\b", "".join([definitions, *launches]))]
    return Rendered(tuple(imports), "\n" + definitions, launches, reports_failure=False, kernels=definitions)


def _kernel(group: list[Nest], schedule: Schedule, number: int) -> Kernel:
    if group[0].template:
        return templates.template_kernel(group[0], schedule, number)
    name = f"_nest{number}"
    return CombinedNests(group, schedule, name) if len(group) > 1 else TritonNest(group[0], schedule, name)


TRITON = Backend(render, templates=templates.TEMPLATES, rivals_the_library=False)
