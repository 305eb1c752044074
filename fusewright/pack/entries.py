"""Prints the `__init__.py` of a package of kernels, and of each kernel in it."""

from collections.abc import Sequence
from pathlib import Path

import gpu_runner.service

CARRIED = "_carried"
RESERVED = ("kernel", "op", "wrap", "json", "torch", "functools", "importlib", "sys", "os", "layers", "reference")
"""What the printed files name themselves, and so a kernel cannot be called."""
_SHIPPED = Path(__file__).with_name("shipped")
_COPIED = {
    "_forms.py": Path(gpu_runner.service.__file__).with_name("packing") / "forms.py",
    "_operator.py": _SHIPPED / "operator.py",
    "_tracing.py": _SHIPPED / "tracing.py",
}
_RELATIVE = {"gpu_runner.service.packing.forms": "._forms", "fusewright.pack.shipped.operator": "._operator"}

_PACKAGE = '''"""Kernels made by Fusewright. They need torch and nothing else of it.

{uses}

pack.json says which libraries were verified, and each kernel's receipt.json how it was checked and timed.
"""

import importlib as _importlib
{carried}
__version__ = {version!r}
__all__ = {names!r}
_FUNCTIONS = {functions!r}


def __getattr__(name):
    if name not in __all__:
        raise AttributeError(f"module {{__name__!r}} has no attribute {{name!r}}")
    module = _importlib.import_module(f".{{name}}", __name__)
    globals()[name] = getattr(module, name) if name in _FUNCTIONS else module
    return globals()[name]


for _name in __all__:  # Importing a kernel registers its operator.
    try:
        __getattr__(_name)
    except ImportError:  # It is raised again when that kernel is asked for, and the others still work.
        pass
'''
_CARRYING = f'''import os as _os
import sys as _sys

# The modules that the references import. They come last, so that an installed copy is preferred.
_sys.path.append(_os.path.join(_os.path.dirname(__file__), "{CARRIED}"))
'''
_KERNEL = '''"""{use}"""

import functools
import json
import os

import torch

from .._operator import Operator
from .._tracing import Tracer
from . import kernel

with open(os.path.join(os.path.dirname(__file__), "operator.json"), encoding="utf-8") as _file:
    ABOUT = json.load(_file)
_plain = kernel.ModelNew.forward
_last = getattr(kernel, "_Written", kernel.ModelNew)
_stands_alone = hasattr(kernel.ModelNew, "_reference")


def _kernel(module):
    return functools.partial(_plain, module)


def _reference(module):
    return module._reference if _stands_alone else super(_last, module).forward


{making}


_operator = Operator({package!r}, {name!r}, ABOUT, _template, _kernel, _reference) if "calls" in ABOUT else None
op = _operator and _operator.op
TRACER = Tracer({name!r}, _operator, vars(kernel))


def _forward(self, *args, **kwargs):
    """A plain call goes straight to the kernel, and so does not pay for the dispatcher."""
    if torch.compiler.is_compiling():
        return TRACER.call(self, _reference, args, kwargs)
    return _plain(self, *args, **kwargs)


kernel.ModelNew.forward = functools.wraps(_plain)(_forward)
{exports}
'''
_FROM_A_FILE = """def _template():
    given = getattr(kernel, "get_init_inputs", list)()
    module = kernel.ModelNew(*(given if isinstance(given, (list, tuple)) else [] if given is None else [given]))
    return module.eval() if ABOUT["eval"] else module"""
_FROM_THE_API = '''_first = []


def _template():
    if not _first:
        raise RuntimeError(f"the operator takes its settings from your own code, so call {__name__}.wrap() first")
    return _first.pop()


def wrap(original):
    """Returns your module or function with the kernel in it. The operator takes the settings of the first."""
    fast = kernel.wrap(original)
    if _operator:
        _first.append(fast if isinstance(fast, torch.nn.Module) else fast.module)
        _operator.template()
        _first.clear()
    return fast'''
_REFRESH = """
if _operator and ABOUT["freezes"]:
    _refresh = kernel.ModelNew.refresh

    def _refresh_both(self, *args, **kwargs):
        _operator.refresh()
        return _refresh(self, *args, **kwargs)

    kernel.ModelNew.refresh = _refresh_both"""


def shared_files(version: str, uses: dict[str, str], functions: Sequence[str], carries: bool) -> dict[str, str]:
    """Returns the files at the top of the package. `uses` has a line for each kernel."""
    files = {name: path.read_text(encoding="utf-8") for name, path in _COPIED.items()}
    for absolute, relative in _RELATIVE.items():
        files = {name: text.replace(f"from {absolute} ", f"from {relative} ") for name, text in files.items()}
    files["__init__.py"] = _PACKAGE.format(
        uses="\n".join(f"    {use}" for use in uses.values()),
        carried=_CARRYING if carries else "",
        version=version,
        names=list(uses),
        functions=list(functions),
    )
    return files


def use_of(package: str, name: str, kind: str, is_live: bool, has_origin: bool) -> str:
    if has_origin:
        return f"from {package} import {name}"
    if is_live:
        return f"fast = {package}.{name}.wrap(your_{kind})"
    return f"model = {package}.{name}.ModelNew(...)"


def kernel_entry(package: str, name: str, use: str, is_live: bool, origin: tuple[str, str] | None) -> str:
    """`origin` is the module and the name from which a function's reference is imported."""
    exports = "ModelNew = kernel.ModelNew" + ("" if is_live else "\nModel = kernel.Model") + _REFRESH
    if origin:
        exports += f"\n\nfrom {origin[0]} import {origin[1]} as _original\n\n{name} = wrap(_original)"
    making = _FROM_THE_API if is_live else _FROM_A_FILE
    return _KERNEL.format(use=use, package=package, name=name, making=making, exports=exports)
