"""Makes an LLM's code into a whole kernel.py, by adding its builder, the reference and a guard."""

import ast
import re

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.jobs import Assembled, AssembleJob
from agent_runtime.contracts.schedule import Splitting
from agent_runtime.errors import InputError
from gpu_runner.compiler.backends.base import Support
from gpu_runner.compiler.backends.building import needs, tolerant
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
from gpu_runner.compiler.backends.surroundings import completed, copied, use_of, with_guard_lines
from gpu_runner.compiler.passes import freezing
from gpu_runner.compiler.passes.fuse import Program, fuse
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.hints import LIST_FUNCTION
from gpu_runner.problem.imports.showing import reference_of
from gpu_runner.problem.source import apply_edits, embeddable, parse
from gpu_runner.problem.source import imports as imports_package
from gpu_runner.toolchains import DSLS
from gpu_runner.toolchains.cpp import without_torch

_THE_PROBLEMS = ("Model", "get_inputs", "get_init_inputs", LIST_FUNCTION)
_HEADER = '''"""{passes} written by a language model. receipt.json records how Fusewright checked and timed it.

{use}Sizes       {sizes}
{needs}

Any other call{gradients} runs the reference and warns once.
"""'''
_STANDING_ALONE = """    def _reference(self, *args, **kwargs):
        if isinstance(self, Model):  # The code could not be built.
            return Model.forward(self, *args, **kwargs)
        reference = Model(*self._made_from[0], **self._made_from[1]).train(self.training)
        return torch.func.functional_call(reference, dict(self.state_dict(keep_vars=True)), args, kwargs)

"""
_UNLESS_BUILT = """if _build_failures:  # None of the code above may run, since the reference could reach it too.

    class _Written(Model):
        pass"""
_BUILDERS = ("build_cpp", "build_cuda", "build_ascendc", "load_inline", "_jit_compile")
_BUILT_LATE = f"""class _Constructed(_Written):
    def __init__(self, *args, **kwargs):
        try:
            super().__init__(*args, **kwargs)
        except Exception:
            _Unbuilt({_BUILDERS})
        if _build_failures:
            self.__dict__ = vars(Model(*args, **kwargs))"""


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
    dsl, builds_late = DSLS[job.prepared.dsl], _builds_late(tree)
    retries = builds_late and not any(_updates(variant) for variant in (job.graph, *job.graph.variants))
    methods = _guard(program, defined, unfused, retries, imports_package(code.body, "triton"))
    support, precondition = dsl.support(code.body), dsl.precondition(code.body)
    helpers = Support() if framework else python_helpers(code.body, job.prepared.dsl, graph.namespace)
    if freezing.HELPERS in helpers.definitions + code.body:
        methods = freezing.thawing(methods) + freezing.refresh_method(freezes=True, may_inherit=True)
    futures = dict.fromkeys([*(reference.futures if reference else ()), *code.futures])
    own_imports = framework.imports if framework else ("import torch",)
    own_reference = "" if extends else _STANDING_ALONE
    guards = guard_support(program, methods)
    late = [_BUILT_LATE] if builds_late and reference else []
    model = f"class ModelNew({'_Constructed' if late else '_Written'}):\n{own_reference}{methods}"
    unbuilt, ending = copied("unbuilt"), completed(model, graph, not reference)
    tritons = [line for line in helpers.imports if "triton" in line]
    standard = {*guards.imports, *support.imports, *helpers.imports, *unbuilt.imports, *ending.imports} - {*tritons}
    # Without the new name, `super(ModelNew, self)` would mean the guard.
    renamed = re.sub(r"\bModelNew\b", "_Written", code.body)
    checks = [tolerant(precondition)] if precondition else []
    imports, builder, named, own, guarded = without_clashes(
        [
            "\n".join([*sorted(standard), *own_imports]),
            "\n\n\n".join(
                filter(
                    None,
                    [
                        unbuilt.definitions,
                        without_torch(support.definitions) if framework else support.definitions,
                        *checks,
                    ],
                )
            ),
            tolerant("\n".join([*tritons, helpers.definitions])),
            tolerant(renamed, precondition),
            "\n\n\n".join([guards.definitions, _UNLESS_BUILT, *late, ending.definitions]),
        ],
        graph.namespace,
    )
    header = _HEADER.format(
        passes="A kernel that trains," if problem.backward else "A forward pass",
        use="" if reference else f"{use_of(graph)}\n",
        sizes=served_sizes(graph),
        needs=needs(problem.framework, dsl.needs(code.body), reference.body if reference else ""),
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
        f"# The guard.\n{with_guard_lines(guarded)}",
    ]
    return Assembled(source="\n\n\n".join(filter(None, parts)) + "\n")


def _builds_late(tree: ast.Module) -> bool:
    """Whether the code builds inside a function, and so perhaps only when it is constructed or called."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
    calls = (node for function in functions for node in ast.walk(function) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func).endswith((*_BUILDERS, "cpp_extension.load")) for call in calls)


def _updates(graph: Graph) -> list[str]:
    return [*graph.updates, *(graph.training.assignments if graph.training else ())]


def _retried(call: str, graph: Graph) -> list[str]:
    """If the call fails to build, it is made again, and the guard then refuses it. That would repeat an update."""
    again = f"return self.{method_of(graph)}({signature(graph)})"
    return ["try:", f"    {call}", "except Exception:", f"    _Unbuilt({_BUILDERS})", again]


def _guard(program: Program, defined: set[str], unfused: str, retries: bool, uses_triton: bool) -> str:
    """Prints the guard's methods. The calls of a variant go to the code's own method for it, if it has defined one."""
    graph, targets = program.graph, {}
    for k, variant in enumerate((program, *program.variants)):
        own = variant_method(graph, k)
        targets[id(variant)] = own if own in defined else method_of(graph)

    def body(variant: Program) -> list[str]:
        call = f"return super().{targets[id(variant)]}({variant.graph.passed_as_in_example})"
        return _retried(call, graph) if retries else [call]

    return guarded_methods(program, body, unfused, uses_triton)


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
    updated = _updates(graph)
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
