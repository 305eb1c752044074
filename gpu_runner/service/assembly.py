"""Makes an LLM's code into a whole kernel.py, by adding its builder, the reference and a guard."""

import ast
import re

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.jobs import Assembled, AssembleJob
from agent_runtime.contracts.schedule import Splitting
from agent_runtime.errors import InputError
from gpu_runner.compiler.backends.base import Support
from gpu_runner.compiler.backends.guards import (
    guard_support,
    guarded_methods,
    method_of,
    served_sizes,
    signature,
    variant_method,
)
from gpu_runner.compiler.backends.named import python_helpers
from gpu_runner.compiler.backends.namespace import without_clashes
from gpu_runner.compiler.passes import freezing
from gpu_runner.compiler.passes.fuse import Program, fuse
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.hints import LIST_FUNCTION
from gpu_runner.problem.imports.showing import reference_of
from gpu_runner.problem.source import apply_edits, embeddable, parse
from gpu_runner.toolchains import DSLS
from gpu_runner.toolchains.cpp import without_torch

_THE_PROBLEMS = ("Model", "get_inputs", "get_init_inputs", LIST_FUNCTION)
_HEADER = '''"""{passes} written by a language model. receipt.json records how Fusewright checked and timed it.

Sizes: {sizes}.

Any other call{gradients} runs the reference and warns once.
"""'''
_STANDING_ALONE = """    def _reference(self, *args, **kwargs):
        reference = Model(*self._made_from[0], **self._made_from[1]).train(self.training)
        return torch.func.functional_call(reference, dict(self.state_dict(keep_vars=True)), args, kwargs)

"""


def assemble(job: AssembleJob) -> Assembled:
    problem = job.prepared.problem
    try:
        tree = parse(job.code, "the code")
    except InputError as error:
        return Assembled(fault=str(error))
    written = next((s for s in reversed(tree.body) if isinstance(s, ast.ClassDef) and s.name == "ModelNew"), None)
    if written is None:
        return Assembled(fault="the code defines no class `ModelNew` at its top level")
    extends = [ast.unparse(base) for base in written.bases] == ["Model"]
    framework, method = FRAMEWORKS.get(problem.framework), method_of(job.graph)
    if (problem.live or framework) and not extends:
        return Assembled(fault="`ModelNew` must derive from `Model`")
    # A copy of the reference may differ from it, and the fallback must be the real one.
    copies: list[ast.stmt] = [
        s for s in tree.body if isinstance(s, ast.ClassDef | ast.FunctionDef) and s.name in _THE_PROBLEMS
    ]
    copies += [s for s in tree.body if isinstance(s, ast.ImportFrom) and s.module == "fusewright.kernels"]
    code = embeddable(apply_edits(job.code, [(s, "") for s in copies if not getattr(s, "decorator_list", None)]))
    reference = reference_of(problem)
    graph = _guard_only(job.graph, extends, problem.eval)
    unfused = f"{f'super(_Written, self).{method}' if extends else 'self._reference'}({signature(graph)})"
    program = fuse(graph, Splitting())
    defined = {statement.name for statement in written.body if isinstance(statement, ast.FunctionDef)}
    methods = _guard(program, defined, unfused)
    support = DSLS[job.prepared.dsl].support(code.body)
    helpers = Support() if framework else python_helpers(code.body, job.prepared.dsl, graph.namespace)
    if freezing.HELPERS in helpers.definitions + code.body:
        methods = freezing.thawing(methods) + freezing.refresh_method(freezes=True, may_inherit=True)
    futures = dict.fromkeys([*(reference.futures if reference else ()), *code.futures])
    own_imports = framework.imports if framework else ("import torch",)
    own_reference = "" if extends else _STANDING_ALONE
    guards = guard_support(program, methods)
    imports, builder, named, own, guarded = without_clashes(
        [
            "\n".join([*sorted({*guards.imports, *support.imports, *helpers.imports}), *own_imports]),
            without_torch(support.definitions) if framework else support.definitions,
            helpers.definitions,
            re.sub(r"\bModelNew\b", "_Written", code.body),  # Or `super(ModelNew, self)` would mean the guard.
            f"{guards.definitions}\n\n\nclass ModelNew(_Written):\n{own_reference}{methods}",
        ],
        graph.namespace,
    )
    header = _HEADER.format(
        passes="A kernel that trains," if problem.backward else "A forward pass",
        sizes=served_sizes(graph),
        gradients="" if problem.backward else ", or one that needs gradients,",
    )
    parts = [
        "\n".join([header, "", *futures, imports]),
        builder,
        named,
        f"# The reference, which also serves every call that the kernel does not.\n{reference.body}"
        if reference
        else "Model = torch.nn.Module",
        f"# The LLM's code.\n{own}",
        f"# The guard.\n{guarded}",
    ]
    return Assembled(source="\n\n\n".join(filter(None, parts)) + "\n")


def _guard(program: Program, defined: set[str], unfused: str) -> str:
    """Prints the guard's methods. The calls of a variant go to the code's own method for it, if it has defined one."""
    graph, targets = program.graph, {}
    for k, variant in enumerate((program, *program.variants)):
        own = variant_method(graph, k)
        targets[id(variant)] = own if own in defined else method_of(graph)

    def call(variant: Program) -> list[str]:
        return [f"return super().{targets[id(variant)]}({variant.graph.passed_as_in_example})"]

    return guarded_methods(program, call, unfused)


def _guard_only(graph: Graph, extends: bool, in_eval: bool) -> Graph:
    """Strips a graph to its guards. A class that does not derive from `Model` need not have its attributes, so its
    constructor's arguments and its mode are guarded instead."""
    inputs = tuple(given for given in graph.inputs if extends or given.is_argument)
    named = set(re.findall(r"\w+", str([given.value.shape for given in inputs])))
    symbols, unknown = [], set() if extends else {"self"}

    def is_known(text: str) -> bool:
        return unknown.isdisjoint(re.findall(r"\w+", text))

    for symbol in graph.symbols:
        if symbol.name in named or (symbol.formula and is_known(symbol.formula)):
            symbols.append(symbol)
        else:
            unknown.add(symbol.name)
    conditions = list(filter(is_known, graph.assumptions))
    if any(".training" in c for c in graph.assumptions):
        conditions.append(f"self.training is {not in_eval}")
    if graph.trains:  # The gates have checked no gradient of a weight that was frozen.
        frozen = (given.access for given in graph.inputs if given.is_parameter and not given.requires_grad)
        conditions += [f"not ({access}.requires_grad and torch.is_grad_enabled())" for access in frozen]
    updated = [*graph.updates, *(graph.training.assignments if graph.training else ())]
    changes = {
        "inputs": inputs,
        "symbols": tuple(symbols),
        "size_conditions": tuple(filter(is_known, graph.size_conditions)),
        "assumptions": graph.assumptions if extends else tuple(conditions),
        "init_args": graph.init_args or (None if extends else "{}"),
        "nodes": (),
        "outputs": (),
        "aliases": {},
        "training": None,
        "updates": {name: name for name in updated if any(given.value.name == name for given in inputs)},
        "variants": tuple(_guard_only(variant, extends, in_eval) for variant in graph.variants),
    }
    return graph.model_copy(update=changes)
