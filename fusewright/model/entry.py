"""Kernels for a whole model, made by Fusewright. They need torch and nothing else of it.

    apply(model)    swap the kernels in, in place; returns the model
    revert(model)   take them out again
    counts(model)   hits and fallbacks, for each swapped layer
    refresh(model)  forget what was derived from frozen weights, after editing one all the same
    operators       the `torch.library` operator of each kernel, by name

bindings.py says which calls each kernel takes, and receipt.json how the model was checked and timed.
"""

import hashlib
import sys
import types
from pathlib import Path


def _load(path: Path) -> types.ModuleType:
    """Named by its text, so that folders share what they have in common, and a rewritten one is read again."""
    text = path.read_bytes()
    name = f"fusewright_{path.stem}_{hashlib.sha256(text).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(text, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_here = Path(__file__).resolve().parent
_swaps = _load(_here / "swaps.py")
_bindings = _load(_here / "bindings.py").BINDINGS
_kit = _swaps.Kit([(binding, _load(_here / binding.name / "kernel.py")) for binding in _bindings])
apply, revert, operators = _kit.apply, _kit.revert, _kit.operators
counts, refresh = _swaps.counts, _swaps.refresh
