"""Prints what every kernel.py has besides its kernels and guards: the fallback's warning, pickling, and `wrap`."""

import ast
import re

from agent_runtime.contracts.graph import Graph
from gpu_runner.compiler.backends.base import RUNTIME, Support, copied_from
from gpu_runner.problem.frameworks import FRAMEWORKS

_FALL_BACK = '''_warned = weakref.WeakSet()


def _cause(seen):
    """Says what differs between a call and the nearest variant of the kernel."""
    if isinstance(seen, str):  # The caller knows the cause.
        return seen
    if _build_failures:
        return _Unbuilt.cause(){obstacles}
    nearest = min(({report}(lines, globals() | seen) for lines in _GUARD_LINES), key=lambda each: each.distance)
    return nearest.differences[0][1] if nearest.differences else "this call is not one that the kernel was made for"


def _fall_back(model, seen):{defaults}
    if os.environ.get("FUSEWRIGHT_STRICT") == "1":
        raise RuntimeError(_cause(seen) + ", and falling back is off (FUSEWRIGHT_STRICT, which the gates set)")
    if (subject := _Unbuilt if _build_failures else model) not in _warned:
        _warned.add(subject)
        frame, level = sys._getframe(), 1  # The warning points at the caller, past this file and nn.Module.
        while frame and (frame.f_globals is globals() or frame.f_globals.get("__name__") == "torch.nn.modules.module"):
            frame, level = frame.f_back, level + 1
        warnings.warn(_cause(seen) + ", so the {reference} is running instead", RuntimeWarning, stacklevel=level)


_Unbuilt.is_loading = False'''
_OBSTACLES = """
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return "this call runs under torch.compile, which cannot see into a kernel"
    if not _is_plain_call():
        return _TorchGuardReport.obstacle()"""
_OLD_DEFAULTS = "\n    _refuse_old_defaults({code}, _made_for, seen)"
_EDITED_DEFAULTS = "_follow_edited_defaults(ModelNew, Model, _made_for, _fall_back)"
_PICKLING = """

    def __reduce_ex__(self, protocol):
        return _kernel_file.reduced(self, super().__reduce_ex__, protocol)"""
_NOT_ALONE = """

    def __init__(self, *args, **kwargs):
        if type(self) is ModelNew:
            raise TypeError("this kernel runs on your own {thing}: use wrap({thing}), from the same file")
        super().__init__(*args, **kwargs)"""
_MADE_FOR = '''def _made_for({}):
    """The parameters of the code that the kernel was made from."""'''
_WRAP_MODULE = '''def wrap(module):
    """Return a drop-in for `module` that shares its parameters, and runs its own code for any other call."""
    return _wrap_module(module)'''
_WRAP_FUNCTION = '''def wrap(function):
    """Return a drop-in for `function`, which calls it for any call that the kernel does not serve."""
    if not callable(function := _without_a_kernel(function)):
        raise TypeError("wrap() takes the function that this kernel was made for, not " + repr(function)[:60])
    return _as_function(_wrap_module(_as_module(function)), function, _kernel_file.wrap)'''
_USE = """    import kernel
    fast = kernel.wrap({thing})  # Your own, like the one that was given to fusewright.optimize.
"""


def copied(*names: str) -> Support:
    parts = [copied_from(RUNTIME / "kernel_file" / f"{name}.py") for name in names]
    return joined(*parts)


def joined(*parts: Support) -> Support:
    imports = dict.fromkeys(line for part in parts for line in part.imports)
    return Support(tuple(imports), "\n\n\n".join(part.definitions for part in parts if part.definitions))


def fallback_support(graph: Graph) -> Support:
    """Returns `_fall_back`, which words its warning by running the guard's text again."""
    imports = ("import os", "import sys", "import warnings", "import weakref")
    if graph.framework in FRAMEWORKS:
        own = _FALL_BACK.format(obstacles="", defaults="", report="_GuardReport", reference="reference")
        return joined(copied("report"), Support(imports, own))
    code = "model.function" if graph.is_function else "_forward_behind(model, globals())"
    own = _FALL_BACK.format(
        obstacles=_OBSTACLES,
        defaults=_OLD_DEFAULTS.format(code=code) if _has_defaults(graph) else "",
        report="_TorchGuardReport",
        reference="PyTorch reference",
    )
    reports = copied("report", "torch_report")
    placed = reports.definitions.replace('device = "cpu"', f'device = "{graph.device}"')
    return joined(Support(reports.imports, placed), Support(imports, own))


def use_of(graph: Graph | None) -> str:
    """Prints the header's example for a kernel.py that holds no reference."""
    return _USE.format(thing=_thing(graph))


def _thing(graph: Graph | None) -> str:
    return "original" if graph is None else "function" if graph.is_function else "module"


def _declared(graph: Graph) -> str:
    if not graph.signature:
        return graph.passed
    renamed = re.search(r"= \(lambda (.*): \(", graph.signature.unpacking)
    return renamed[1] if renamed else graph.signature.declared


def _has_defaults(graph: Graph) -> bool:
    return graph.framework not in FRAMEWORKS and "=" in _declared(graph)


def completed(model: str, graph: Graph, is_live: bool) -> Support:
    """Ends the class `ModelNew`, and adds what follows it. `with_guard_lines` fills in the table."""
    model += _PICKLING
    parts = [copied("pickling")]
    if is_live or _has_defaults(graph):
        parts += [Support((), _MADE_FOR.format(_declared(graph))), copied("defaults")]
    if _has_defaults(graph) and not is_live:
        parts.append(Support((), _EDITED_DEFAULTS))
    if is_live:
        model += _NOT_ALONE.format(thing=_thing(graph))
        parts.append(copied("wrapping"))
        parts += [copied_from(RUNTIME / "function.py")] if graph.is_function else []
        parts.append(Support((), _WRAP_FUNCTION if graph.is_function else _WRAP_MODULE))
    table = "# The text of each variant's guard. Only a fallback's warning reads it.\n_GUARD_LINES = []"
    return joined(Support((), model), *parts, Support((), table))


def with_guard_lines(guarded: str) -> str:
    """Copies the guards into their table. This comes last, since a name in them may have been changed."""
    lines, rows = guarded.split("\n"), list[str]()
    model = next(s for s in ast.parse(guarded).body if isinstance(s, ast.ClassDef) and s.name == "ModelNew")
    for guard in (s for method in model.body for s in getattr(method, "body", ()) if isinstance(s, ast.Try)):
        if isinstance(last := guard.body[-1], ast.Assign) and ast.unparse(last.targets[0]) == "covered":
            own = (line[last.col_offset :] for line in lines[guard.lineno : last.end_lineno])
            rows += ["    [", *(f"        {line!r}," for line in own if "_can_launch" not in line), "    ],"]
    return re.sub(r"\[\]$", lambda _: "\n".join(["[", *rows, "]"]), guarded)
