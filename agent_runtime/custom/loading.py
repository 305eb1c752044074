"""Loads an agent from its file. A Python file is the user's trusted code, and runs in this process."""

import contextlib
import importlib
import linecache
import sys
import threading
import types
from pathlib import Path
from typing import TypeVar

from agent_runtime.contracts.envelope import new_id
from agent_runtime.custom.definition import Definition, described, runnable
from agent_runtime.custom.folder import source_of
from agent_runtime.errors import InputError

Kind = TypeVar("Kind", bound=Definition)
_folders: dict[Path, set[str]] = {}
"""Maps the folder that we put on `sys.path` to the modules that had been imported before."""
_switching = threading.Lock()


def load(path: Path, kind: type[Kind]) -> dict[str, Kind]:
    """Returns the agents that the file defines, by name, each of them checked."""
    found = _run(path.absolute(), kind) if path.suffix == ".py" else [kind.from_card(path.absolute())]
    for definition in found:
        runnable(definition)
    return {definition.name: definition for definition in found}


def load_one(path: Path, name: str, kind: type[Kind]) -> Kind:
    return named(load(path, kind), name, path)


def named(found: dict[str, Kind], name: str, path: Path) -> Kind:
    """Returns the agent that `listed` promised when it read the file without running it."""
    if name not in found:
        raise InputError(
            f"{path}: name: no variable at the top of the file holds an agent called {name}; "
            "give the name as plain text, or name the file after it"
        )
    return found[name]


def _run(path: Path, kind: type[Kind]) -> list[Kind]:
    _import_from(path.parent)
    module = types.ModuleType(f"fusewright_agent_{new_id()}")
    module.__file__, source = str(path), source_of(path)
    sys.modules[module.__name__] = module  # Dataclasses and postponed annotations look their module up.
    linecache.checkcache()
    try:
        exec(compile(source, path, "exec"), vars(module))
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(described(error, path.parent)) from error
    return [value for value in vars(module).values() if isinstance(value, kind)]


def _import_from(folder: Path) -> None:
    """Lets a file import the modules beside it, and not an earlier version of them."""
    with _switching:
        for old, before in _folders.items():
            tops = {path.stem for path in old.glob("*")}
            places = {
                n: _place_of(m) for n, m in list(sys.modules.items()) if n not in before and n.partition(".")[0] in tops
            }
            for name in places:
                top = old / name.partition(".")[0]
                if (file := places.get(name)) and (Path(file).is_relative_to(top) or file == f"{top}.py"):
                    del sys.modules[name]
            with contextlib.suppress(ValueError):
                sys.path.remove(str(old))
        _folders.clear()
        if str(folder) not in sys.path:
            _folders[folder] = set(sys.modules)
            sys.path.append(str(folder))  # Last, so that a file called `json.py` hides nothing.
        importlib.invalidate_caches()


def _place_of(module: object) -> str | None:
    """Returns a module's file, or a namespace package's folder. `getattr` could set a lazy module loading."""
    own = vars(module) if isinstance(module, types.ModuleType) else {}
    return own.get("__file__") or next(iter(own.get("__path__", ())), None)
