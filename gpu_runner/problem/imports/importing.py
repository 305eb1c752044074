"""Lets a child import the files that came with its problem, and no other problem's."""

import contextlib
import importlib.abc
import importlib.machinery
import random
import sys
import tempfile
import types
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from agent_runtime.contracts.own_files import top_name
from agent_runtime.contracts.problem import Problem
from agent_runtime.errors import InputError
from gpu_runner.problem.imports.caches import forget_fakes
from gpu_runner.problem.source import IMPORTS_FOLDER, on_cpu, without_encoding_line


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        name, source = imported_file(self.path) or ("", "")
        source = on_cpu(source, name, is_imported=True) if _OWN.device == "cpu" and "cuda" in source else source
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: types.ModuleType) -> None:
        """A module runs once, whenever it is first needed. So that its tensors are real, and are the same for the
        reference and the kernel, it runs outside any fake mode and with a seed of its own."""
        with _disable_current_modes(), _seeded(zlib.crc32(module.__name__.encode())), torch.device(_OWN.device):
            super().exec_module(module)


class _Finder(importlib.abc.MetaPathFinder):
    """Serves the files' own names alone. Their folder is not on `sys.path`."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.names: set[str] = set()
        self.root, self.device = "", "cpu"
        self.searched: tuple[str, ...] = ()

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name.partition(".")[0] not in self.names:
            return None
        finder = importlib.machinery.PathFinder
        if (spec := finder.find_spec(name, path or [self.root])) and spec.origin and imported_file(spec.origin):
            spec.loader = _Loader(name, spec.origin)
        elif spec and not (spec.origin or path):
            # A namespace package may have installed parts. A plain list is not worked out again from `sys.path`.
            other = finder.find_spec(name)
            parts = list(other.submodule_search_locations or ()) if other and not other.origin else []
            spec.submodule_search_locations = [str(Path(self.root, name)), *parts]
        return spec

    def modules(self) -> dict[str, types.ModuleType]:
        return {name: each for name, each in list(sys.modules.items()) if name.partition(".")[0] in self.names}


_OWN = _Finder()


def offer_files(problem: Problem, device: str, folder: str, to_kernel: bool = False) -> None:
    """Makes the problem's files importable, in place of any others. A kernel's own never reach the reference."""
    files = problem.kernel_files | problem.files if to_kernel else problem.files
    _OWN.searched, _OWN.device = problem.searched, device
    if files == _OWN.files and (not files or Path(_OWN.root).is_dir()):
        return
    for name in _OWN.modules():
        del sys.modules[name]
    if _OWN.files and (tracer := sys.modules.get("torch._dynamo.symbolic_convert")):
        getattr(getattr(tracer, "_import_module", None), "cache_clear", list)()  # Dynamo keeps modules by name.
    _OWN.files, _OWN.names = {}, set()
    if taken := [path for path in files if top_name(path) in sys.modules]:
        raise InputError(f"{taken[0]} would hide the library `{top_name(taken[0])}`, which is in use; rename it")
    _OWN.root = tempfile.mkdtemp(prefix=IMPORTS_FOLDER, dir=folder)
    for path, source in files.items():
        # Real files, because Triton and torch.compile read functions' source.
        Path(_OWN.root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(_OWN.root, path).write_text(without_encoding_line(source), encoding="utf-8")
    _OWN.files, _OWN.names = files, set(map(top_name, files))
    if _OWN not in sys.meta_path:
        sys.meta_path.insert(0, _OWN)


@contextlib.contextmanager
def leaving_no_fakes() -> Iterator[None]:
    """Surrounds a run on fake or hollow tensors, which the user's modules may have cached."""
    try:
        yield
    finally:
        forget_fakes(list(_OWN.modules().values()))


def imported_file(path: str) -> tuple[str, str] | None:
    """Returns the name that the user knows the file by and its text, if it is one that came with the problem."""
    name = path.removeprefix(f"{_OWN.root}/")
    return (name, _OWN.files[name]) if name != path and name in _OWN.files else None


def without_scratch_paths(text: str) -> str:
    return text.replace(f"{_OWN.root}/", "") if _OWN.files else text


def where_we_looked(module: str | None) -> str:
    """Says why a module was not found, and what to do."""
    if module and module.partition(".")[0] in _OWN.names:
        return (
            f"no {module.replace('.', '/')}.py came with the problem. Only Python files that an import names are "
            "sent, so add a plain `import` for a computed name, and install a package that has compiled parts"
        )
    if _OWN.searched:
        return f"it is not installed on the runner, and is not in {', '.join(_OWN.searched)}"
    return "it is not installed on the runner, and is not among the `files` that came with the problem"


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if _OWN.device == "cuda" else []
    states = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng(devices):
        for start in (torch.default_generator.manual_seed, random.seed, numpy.random.seed):
            start(seed)
        if devices:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            numpy.random.set_state(states[1])
