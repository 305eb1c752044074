"""Lets a model keep its kernel through pickle and deepcopy. Everything below the imports is copied into kernel.py."""

import hashlib
import importlib.machinery
import linecache
import operator
import pickle
import sys
import types
from typing import Any

_UNPICKLE = """
import linecache, sys, types
if name not in sys.modules:
    module, file = types.ModuleType(name), name + ".py"
    module.__file__ = path or file  # A packed kernel's libraries are beside it.
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    sys.modules[name] = module
found = sys.modules[name]._kernel_file
"""


class _KernelFile:
    """This file, in a pickle: its name if another process can import that, and otherwise its text."""

    def __init__(self) -> None:
        self.names, self.path = globals(), sys._getframe().f_code.co_filename
        linecache.checkcache(self.path)  # The text is read now, since the file may be replaced later.
        self.source = "" if self.path.startswith("<") else "".join(linecache.getlines(self.path, self.names))

    def is_importable(self) -> bool:
        name = self.names.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is not self.names:
            return False
        folders = getattr(sys.modules.get(name.rpartition(".")[0]), "__path__", None)
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        return name == "__main__" or bool(spec and spec.origin == self.names.get("__file__"))

    def __deepcopy__(self, memo: Any) -> "_KernelFile":
        return self

    def __reduce__(self) -> Any:
        if self.is_importable():
            return "_kernel_file"
        if not self.source:
            raise pickle.PicklingError("this kernel was loaded with exec(), so its text is unknown; import its file")
        name = f"fusewright_kernel_{hashlib.sha256(self.source.encode()).hexdigest()[:16]}"
        while getattr(sys.modules.setdefault(name, types.ModuleType(name)), "_kernel_file", self) is not self:
            name += "_"
        # The model's layers are pickled next, by their classes' names, which must be those that the loader gives.
        vars(sys.modules[name]).update(self.names, __name__=name, __spec__=None, _kernel_file=self)
        self.rename(self.names, name)
        scope = {"name": name, "source": self.source, "path": self.names.get("__file__")}
        return eval, ("exec(text, scope) or scope['found']", {"text": _UNPICKLE, "scope": scope})

    def rename(self, members: Any, name: str) -> None:
        for member in list(members.values()):
            if isinstance(member, type | types.FunctionType) and member.__module__ == self.names["__name__"] != name:
                member.__module__ = name
                self.rename(vars(member), name)

    def reduced(self, model: Any, usual: Any, protocol: int) -> Any:
        """Answers `__reduce_ex__` for a `ModelNew`, or for what `wrap` made."""
        base = vars(type(model)).get("_fusewright_base")
        if not base and type(model) is not self.names["ModelNew"]:
            return usual(protocol)
        state = model.__getstate__() if hasattr(model, "__getstate__") else vars(model)
        handles = self.handles(state) if isinstance(state, dict) else {}
        if not base and not handles and self.is_importable():
            return usual(protocol)
        return operator.methodcaller("blank", base), (self,), state | handles if handles else state

    def blank(self, base: type | None) -> Any:
        return object.__new__(self.names["_drop_in_class"](base) if base else self.names["ModelNew"])

    def wrap(self, original: Any) -> Any:
        return self.names["wrap"](original)

    def handles(self, state: dict[str, Any]) -> dict[str, Any]:
        """A constructor may have kept this file's library, or a function of it. Those are pickled by their names."""
        known: dict[int, tuple[str, ...]] = {}
        for name, library in self.names.items():
            if type(library).__name__ == "CDLL":
                known |= {id(f): (name, key) for key, f in vars(library).items() if isinstance(f, library._FuncPtr)}
                known[id(library)] = (name,)
        return {key: _LibraryHandle(self, known[id(value)]) for key, value in state.items() if id(value) in known}

    def find(self, library: str, function: str = "") -> Any:
        return getattr(self.names[library], function) if function else self.names[library]


class _LibraryHandle:
    def __init__(self, file: _KernelFile, names: tuple[str, ...]) -> None:
        self.file, self.names = file, names

    def __reduce__(self) -> Any:
        return operator.methodcaller("find", *self.names), (self.file,)


_kernel_file = _KernelFile()
