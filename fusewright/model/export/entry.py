"""A model's compiled graphs, made by Fusewright. They need torch and nothing else of it.

    apply(model)    have the model run the compiled graphs, in place; returns the model
    revert(model)   undo that
    counts(model)   hits and fallbacks, for each layer whose `forward` was replaced
    refresh(model)  forget what was derived from frozen weights, after editing one all the same

graphs.json says which calls each graph takes, and receipt.json how the model was checked and timed.
"""

import hashlib
import sys
import types
from pathlib import Path


def _load(folder: Path) -> types.ModuleType:
    """Names the code by its text, so that folders share what they have in common, and a rewritten one is read again."""
    stems = "training_call", "kept_call", "graphs", "differences", "forwards"
    texts = {stem: (folder / f"{stem}.py").read_bytes() for stem in stems}
    package = f"fusewright_export_{hashlib.sha256(b''.join(texts.values())).hexdigest()[:12]}"
    if package not in sys.modules:
        for stem, text in texts.items():
            module = sys.modules[f"{package}.{stem}"] = types.ModuleType(f"{package}.{stem}")
            module.__file__, module.__package__ = str(folder / f"{stem}.py"), package
            exec(compile(text, module.__file__, "exec"), vars(module))
        sys.modules[package] = types.ModuleType(package)
    return sys.modules[f"{package}.forwards"]


_here = Path(__file__).resolve().parent
_forwards = _load(_here)
_kit = _forwards.Kit.read(_here)
apply, revert, counts, refresh = _kit.apply, _kit.revert, _forwards.counts, _forwards.refresh
