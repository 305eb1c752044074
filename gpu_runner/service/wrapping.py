"""Completes the problem file that `naming` began, for a function, a module class or a module. It runs in a child."""

import ast
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError
from gpu_runner.problem.imports.naming import EXAMPLE, INIT_EXAMPLE, TARGET
from gpu_runner.problem.loading import run_problem

_Parameter = inspect.Parameter
_COPY = f"    def __init__(self):\n        vars(self).update(vars(copy.deepcopy({TARGET})))"
_DEFAULT = """import inspect


def _default(function, name):
    return inspect.signature(function).parameters[name].default"""


class _Example(NamedTuple):
    """The arguments that a function of the file returned, each as an expression that picks it from them."""

    statement: str
    args: list[str]
    kwargs: dict[str, str]


class _Positional(NamedTuple):
    """A call that is recast to take its arguments by position, as a problem's do."""

    parameters: list[str]
    optional: list[str]
    passed: list[str]
    values: list[str]
    is_as_declared: bool
    """Whether the callee itself takes `values` by position."""

    def method(self, name: str, callee: str, declarer: str) -> str:
        """The defaults are read from `declarer` on import, so that they follow an edit of it."""
        parameters = [f'{p}=_default({declarer}, "{p}")' if p in self.optional else p for p in self.parameters]
        call = f"{'' if name == '__init__' else 'return '}{callee}({', '.join(self.passed)})"
        return f"    def {name}({', '.join(['self', *parameters])}):\n        {call}"


def wrapped(problem: Problem, device: str, folder: str) -> tuple[str, str]:
    """Returns the whole problem file, and a note on how its kernel is called."""
    names, shown = vars(run_problem(problem, device, folder)), problem.filename
    target, methods, makers = names[TARGET], list[str](), list[str]()
    is_class = inspect.isclass(target)
    if not callable(target) or (is_class and not issubclass(target, torch.nn.Module)):
        kind = "a class that does not derive from torch.nn.Module" if is_class else f"a {type(target).__name__}"
        raise InputError(f"{shown} is {kind}; name a function, a module class or a module")
    is_module = is_class or isinstance(target, torch.nn.Module)
    with torch.device(device):
        example = _example(names, EXAMPLE)
        made = _example(names, INIT_EXAMPLE) if is_class and INIT_EXAMPLE in names else _Example("pass", [], {})
    if is_class:
        advice = "give the constructor's arguments with --init '64, eps=1e-5', or define get_init_inputs() beside it"
        init = _positional(target.__init__, made, True, f"{shown} cannot be constructed", advice)
        methods += [] if init.is_as_declared else [init.method("__init__", "super().__init__", f"{TARGET}.__init__")]
        makers += [_maker("get_init_inputs", made, init)] if init.values else []
    elif f"def {INIT_EXAMPLE}(" in problem.source:
        raise InputError(f"--init gives a class its constructor's arguments, and {shown} is not a class")
    elif is_module:
        methods.append(_COPY)
    callee = target.forward if is_module else target
    call = _positional(callee, example, is_class, f"the example inputs do not fit {shown}", "see --inputs")
    if not (is_module and call.is_as_declared):
        ways = ("super().forward", f"{TARGET}.forward") if is_module else (TARGET, TARGET)
        methods.append(call.method("forward", *ways))
    base = TARGET if is_class else f"type({TARGET})" if is_module else "torch.nn.Module"
    model = f"class Model({base}):\n" + ("\n\n".join(methods) or "    pass")
    support = (["import copy"] if _COPY in methods else []) + ([_DEFAULT] if "=_default(" in model else [])
    parts = [problem.source.rstrip(), *support, model]
    source = "\n\n\n".join([*parts, _maker("get_inputs", example, call), *makers]) + "\n"
    if is_class:
        return source, f"`ModelNew` derives from {shown}, and is constructed and called as that is"
    return source, f"`ModelNew()` is {'a copy of' if is_module else 'called as'} {shown}{'' if is_module else ' is'}"


def _example(names: Mapping[str, Any], function: str) -> _Example:
    given = names[function]()
    match given:
        case (tuple(args), dict(kwargs)) if isinstance(given, tuple):
            statement = f"args, kwargs = {function}()"
        case Mapping():
            statement, args, kwargs = f"kwargs = {function}()", (), dict(given)
        case list() | tuple():
            statement, args, kwargs = f"args = {function}()", tuple(given), {}
        case None:
            statement, args, kwargs = "pass", (), {}
        case _:
            statement, args, kwargs = f"args = [{function}()]", (given,), {}
    if odd := [key for key in kwargs if not (isinstance(key, str) and key.isidentifier())]:
        raise InputError(f"a dictionary of example arguments is keyed by their names, and {odd[0]!r} is not one")
    return _Example(statement, [f"args[{k}]" for k in range(len(args))], {key: f'kwargs["{key}"]' for key in kwargs})


def _positional(callee: Callable[..., Any], example: _Example, has_self: bool, fault: str, advice: str) -> _Positional:
    """Keeps the callee's own names and defaults, so that the kernel takes the calls that the callee does."""
    try:
        declared = list(inspect.signature(callee).parameters.values())
    except (TypeError, ValueError):  # A builtin need not have one.
        declared = [_Parameter("args", _Parameter.VAR_POSITIONAL), _Parameter("kwargs", _Parameter.VAR_KEYWORD)]
    if has_self and declared and declared[0].kind is not _Parameter.VAR_POSITIONAL:
        declared = declared[1:]
    try:
        bound = inspect.Signature(declared).bind(*example.args, **example.kwargs).arguments
    except TypeError as error:
        takes = ", ".join(str(each.replace(annotation=_Parameter.empty)) for each in declared)
        raise InputError(f"{fault}: {error}. It takes ({takes}); {advice}") from None
    slots, has_gap = list[_Slot](), False
    for each in declared:
        if each.kind is _Parameter.VAR_POSITIONAL:
            slots += [_Slot(f"{each.name}{k}", value, None, False) for k, value in enumerate(bound.get(each.name, ()))]
        elif each.kind is _Parameter.VAR_KEYWORD:
            slots += [_Slot(name, value, None, True) for name, value in bound.get(each.name, {}).items()]
        elif (default := _literal(each.default)) or each.name in bound:
            by_name = has_gap or each.kind is _Parameter.KEYWORD_ONLY
            slots.append(_Slot(each.name, bound.get(each.name), default, by_name))
        else:
            has_gap = True
    given = max((k + 1 for k, slot in enumerate(slots) if slot.value), default=0)
    required = max((k + 1 for k, slot in enumerate(slots) if not slot.default), default=0)
    return _Positional(
        [slot.name for slot in slots],
        [slot.name for slot in slots[required:]],
        [f"{slot.name}={slot.name}" if slot.by_name else slot.name for slot in slots],
        [str(slot.value or slot.default) for slot in slots[:given]],
        not any(slot.by_name for slot in slots[:given]),
    )


class _Slot(NamedTuple):
    name: str
    value: str | None
    default: str | None
    by_name: bool


def _literal(value: Any) -> str | None:
    """Returns the value as source, if it has such a form."""
    if isinstance(value, torch.dtype):
        return str(value)
    if type(value) is float and abs(value) == float("inf"):
        return f'float("{value}")'
    try:
        return repr(value) if type(ast.literal_eval(repr(value))) is type(value) else None
    except (ValueError, SyntaxError):
        return None


def _maker(name: str, example: _Example, call: _Positional) -> str:
    return f"def {name}():\n    {example.statement}\n    return [{', '.join(call.values)}]"
