"""Turns `pkg.module:name` and its example inputs into the start of a problem file, without running any of it.

What the name stands for is known only once it is imported, so `service.wrapping` adds `Model` in the sandbox.
"""

import ast
import builtins
import keyword
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from agent_runtime.contracts.own_files import RESERVED
from agent_runtime.errors import InputError
from gpu_runner.problem.imports.finding import INIT, Search, place_of
from gpu_runner.problem.imports.statements import bound_by, tree_of
from gpu_runner.problem.source import parse, read_source

TARGET, EXAMPLE, INIT_EXAMPLE, ARGUMENTS = "_target", "_example_inputs", "_example_init", "_arguments"
_NAMED = re.compile(r"(?P<module>[^\n()]+\.py|\w+(\.\w+)*):(?P<name>\w+(\.\w+)*)")
_ARGUMENTS = f"def {ARGUMENTS}(*args, **kwargs):\n    return args, kwargs"


class Named(NamedTuple):
    module: str
    name: str
    search: Search
    file: Path | None
    """This is None for an installed module."""


def is_named(given: str | Path) -> bool:
    """Whether it has the form `pkg.module:name` or `file.py:name`, and is not a file with a colon in its name."""
    return bool(_NAMED.fullmatch(str(given))) and not str(given).endswith(".py") and not os.path.exists(given)


def short_name(given: str | Path) -> str:
    """Returns the name of a problem's output folder."""
    return str(given).rpartition(":")[2] if is_named(given) else Path(given).stem


def is_unwrapped(source: str) -> bool:
    if EXAMPLE not in source:
        return False
    names = _top_level_names(source)
    return {TARGET, EXAMPLE} <= names and "Model" not in names


def find_named(given: str, near: Search | None = None) -> Named:
    where, _, name = given.rpartition(":")
    if any(not part.isidentifier() or keyword.iskeyword(part) for part in name.split(".")):
        raise InputError(f"{given}: `{name}` is not a Python name")
    if not where.endswith(".py"):
        search = near.then(Search.here()) if near else Search.here()
        places, file = search.locate(where.partition(".")[0]), search.file_of(where)
        if places is None or (places and not file):
            inside = [str(place) for place in places or ()] or ["the installed packages", *search.folders()]
            raise InputError(f"there is no module `{where}` in {', '.join(inside)}")
        return Named(where, name, search, file)
    source = read_source(file := Path(where).expanduser())
    _, package = place_of(file := file.resolve(), source)
    module = package if file.name == INIT else ".".join(filter(None, [package, file.stem]))
    if not file.stem.isidentifier() or keyword.iskeyword(file.stem) or module.partition(".")[0] in RESERVED:
        raise InputError(f"{where} cannot be imported as `{module}`, so give it another name, such as my_op.py")
    around = Search.around(file, source)
    return Named(module, name, Search(around.first, around.last), file)


def start_of_problem(
    named: Named, inputs: str | None, init: str | None, sizes: Mapping[str, str]
) -> tuple[str, Search]:
    """Returns the text, and where to look for what it imports. `sizes` are names that `inputs` and `init` may use."""
    source = read_source(named.file) if named.file else ""
    parse(source, str(named.file))
    defined, (first, dot, rest) = _top_level_names(source), named.name.partition(".")
    if named.file and not defined & {first, "*", "__getattr__"} and "globals()" not in source:
        public = ", ".join(sorted(name for name in defined if not name.startswith("_"))[:20]) or "nothing"
        raise InputError(f"{named.file} defines no `{first}`; it has {public}")
    if inputs is None and "get_inputs" not in defined:
        beside = f", or define get_inputs() in {named.file}, returning them as a list" if named.file else ""
        raise InputError(
            f"{named.module}:{named.name} needs example inputs. Add its arguments as in a call, such as "
            f"--inputs 'torch.randn(8, 64), eps=1e-5', or a function that returns them, as --inputs MODULE:NAME{beside}"
        )
    imports = ["import torch", "", f"from {named.module} import {first} as {TARGET}"]
    settings, makers, search = [f"{TARGET} = {TARGET}.{rest}"] if dot else [], list[str](), named.search
    wanted = ((EXAMPLE, "--inputs", inputs, "get_inputs"), (INIT_EXAMPLE, "--init", init, "get_init_inputs"))
    for function, option, given, default in wanted:
        if given is None:
            imports += [f"from {named.module} import {default} as {function}"] if default in defined else []
        elif _NAMED.fullmatch(given.strip()):
            maker = find_named(given.strip(), named.search)
            owner, dot, rest = maker.name.partition(".")
            imports.append(f"from {maker.module} import {owner} as {function}")
            settings += [f"{function} = {function}.{rest}"] if dot else []
            search = search.then(maker.search)
        else:
            call, free = _call_with(given, option)
            settings += [f"{name} = {sizes[name]}" for name in free if name in sizes]
            others = [name for name in free if name not in sizes and name != "torch"]
            imports += [f"from {named.module} import {n}" for n in others if n in defined or not hasattr(builtins, n)]
            makers += [_ARGUMENTS, f"def {function}():\n    return {call}"]
    head = "\n\n".join(filter(None, ["\n".join(dict.fromkeys(imports)), "\n".join(dict.fromkeys(settings))]))
    return "\n\n\n".join([head, *dict.fromkeys(makers)]) + "\n", search


def _call_with(arguments: str, option: str) -> tuple[str, list[str]]:
    """Returns a call with those arguments, and the names that they read."""
    try:
        call = ast.parse(f"{ARGUMENTS}({arguments}\n)", mode="eval").body
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise InputError(f"{option} takes arguments as in a Python call, or MODULE:NAME, and here: {cause}") from None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise InputError(f"{option} takes the arguments of one call, and its brackets do not match")
    names = [node for node in ast.walk(call) if isinstance(node, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {node.arg for node in ast.walk(call) if isinstance(node, ast.arg)}
    return ast.unparse(call), sorted({name.id for name in names} - local - {ARGUMENTS})


def _top_level_names(source: str) -> set[str]:
    return {name for statement in tree_of(source).body for name in bound_by(statement)}
