"""Prints a program as an LLM would write it: the kernels and a `forward`, with no guards, reference or helpers."""

import re
import textwrap
from collections.abc import Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.autograd import AutogradFunction
from gpu_runner.compiler.backends.base import Backend
from gpu_runner.compiler.backends.guards import print_shape, read_off, signature, variant_method
from gpu_runner.compiler.backends.module import bodies_of
from gpu_runner.compiler.backends.named import python_helpers
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.index import Sym
from gpu_runner.compiler.passes.fuse import Program


def render_draft(program: Program, backwards: Sequence[Program], backend: Backend, schedule: Schedule, dsl: str) -> str:
    bodies = bodies_of(program, backwards)
    rendered = backend.render([run for body in bodies for run in body.runs], schedule, False)
    launches, given = iter(rendered.launches), signature(program.graph)
    functions = [body.definition(launches) for body in bodies if isinstance(body, AutogradFunction)]
    methods = []
    for k, (variant, body) in enumerate(zip((program, *program.variants), bodies, strict=True)):
        lines = body.lines(launches, f"super().forward({given})")
        head, *unpacking = program.graph.head(variant_method(program.graph, k))
        summary = [f'"""The guard sends it the calls with {_calls_of(variant, program)}."""'] if k else []
        methods.append("\n".join([head, *indented([*summary, *unpacking, *_bindings(variant, lines), *lines])]))
    model = "class ModelNew(Model):\n" + textwrap.indent("\n\n".join(methods), "    ")
    code = "\n\n\n".join(filter(None, [rendered.as_written.definitions, *functions, model]))
    helpers = python_helpers(code, dsl)
    imports = [*rendered.as_written.imports, *(["import math"] if re.search(r"(?<![\w.])math\.", code) else [])]
    if helpers != python_helpers(code, dsl, program.graph.namespace):  # The problem has taken a helper's name.
        imports, code = [*imports, *helpers.imports], f"{helpers.definitions}\n\n\n{code}"
    return "\n".join([*sorted({*imports, "import torch"}), "", code, ""])


def _bindings(program: Program, body: Sequence[str]) -> list[str]:
    """Prints the assignments that give the body its tensors and sizes."""
    graph = program.graph
    values = {b.name: given.access for given, b in zip(graph.inputs, program.inputs, strict=True)}
    values |= {s.name: s.formula or read_off(Sym(s.name, s.example), program) for s in graph.symbols}
    used, lines = set(re.findall(r"\w+", "\n".join(body))), list[str]()
    for name, value in reversed(values.items()):
        if name in used and name != value:
            lines.insert(0, f"{name} = {value}")
            used.update(re.findall(r"\w+", value))
    return lines


def _calls_of(variant: Program, first: Program) -> str:
    pairs = zip(variant.graph.inputs, variant.inputs, strict=True)
    facts = [f"{b.name} {b.dtype}{print_shape(b.shape)}" for given, b in pairs if given.is_argument]
    facts += [condition for condition in variant.graph.assumptions if condition not in first.graph.assumptions]
    return ", ".join([*facts, *variant.graph.size_conditions]).replace("\\", "\\\\").replace('"', "'")
