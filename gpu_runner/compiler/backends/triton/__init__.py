"""The Triton backend. Each nest is one kernel over tiles of [rows, columns]."""

import re
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import Backend, Launch, Rendered, Run, Support
from gpu_runner.compiler.backends.sharing import NAME, Distinct, digest_of, names_in
from gpu_runner.compiler.backends.triton import helpers, templates
from gpu_runner.compiler.backends.triton.combining import CombinedNests, launch_groups
from gpu_runner.compiler.backends.triton.launching import Kernel
from gpu_runner.compiler.backends.triton.loops import TritonNest
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.passes.memory import created_by

HELPERS = {"_faster": templates.FASTER} | templates.HELPERS | helpers.HELPERS
"""What goes into kernel.py if a kernel, a launch or an earlier helper names it."""
IMPORTS = {
    "triton": "import triton",
    "tl": "import triton.language as tl",
    "libdevice": "from triton.language.extra import libdevice",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor",
}


_NUMBER = 987654321
"""This stands for a kernel's number until it is known whether an equal one came before."""


def render(runs: Sequence[Run], schedule: Schedule, separately: bool) -> Rendered:
    """Triton builds and caches each kernel by itself in any case."""
    distinct, made = Distinct(""), list[list[Launch]]()
    for run in runs:
        made.append([])
        for group in launch_groups(run.nests, schedule):
            kernel, names = _kernel(group, schedule), names_in(group)
            number = distinct.add(kernel.function().replace(str(_NUMBER), NAME), names)
            made[-1].append(Launch(kernel.launch().replace(str(_NUMBER), number), created_by(group), names))
    functions, launches = list(distinct.texts.values()), [launch.code for run in made for launch in run]
    has_rival = any(nest.template and nest.template.is_rival for run in runs for nest in run.nests)
    needed = [templates.FASTER] if has_rival else []
    for name, definition in (templates.HELPERS | helpers.HELPERS).items():
        if re.search(rf"\b{name}\b", "\n".join([*functions, *launches, *needed])):
            needed.append(definition)
    definitions = "\n\n\n".join([*needed, *functions])
    written = Support(_imports([*functions, *launches]), "\n\n\n".join(functions))
    return Rendered(_imports([definitions, *launches]), "\n" + definitions, made, definitions, written)


def _imports(texts: Sequence[str]) -> tuple[str, ...]:
    words = {"triton", "tl", *re.findall(r"\w+", "\n".join(texts))}
    return tuple(line for name, line in IMPORTS.items() if name in words)


def identify(nest: Nest, schedule: Schedule) -> str:
    return digest_of(_kernel([nest], schedule).function(), names_in([nest]))


def _kernel(group: list[Nest], schedule: Schedule) -> Kernel:
    schedule = group[0].schedule or schedule
    if group[0].template:
        return templates.template_kernel(group[0], schedule, _NUMBER)
    name = f"_nest{_NUMBER}"
    return CombinedNests(group, schedule, name) if len(group) > 1 else TritonNest(group[0], schedule, name)


TRITON = Backend(render, identify, templates=templates.TEMPLATES, rivals_the_library=False)
