"""A model's compiled graphs, packed by Fusewright. They need torch: no compiler, and no writable folder.

    apply(model)    have the model run the compiled graphs, in place; returns the model
    revert(model)   undo that
    counts(model)   hits and fallbacks, for each layer whose `forward` was replaced
    refresh(model)  forget what was derived from frozen weights, after editing one all the same

receipt.json says how the model was checked and timed, and pack.json which libraries were verified.
"""

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_here = Path(__file__).resolve().parent


@contextlib.contextmanager
def _without_a_cache() -> Iterator[None]:
    """Importing Dynamo and calling `torch.compile` look for a writable temporary folder, and make Inductor's cache in
    it. The graphs never use that cache, so both are shown a folder that exists, and it is not tried."""
    existing = next(filter(os.path.isdir, (os.environ.get("TMPDIR", ""), "/tmp", str(_here))))
    temporary, cache = tempfile.tempdir, os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    tempfile.tempdir, os.environ["TORCHINDUCTOR_CACHE_DIR"] = temporary or existing, cache or existing
    try:
        yield
    finally:
        tempfile.tempdir = temporary
        if cache is None:
            del os.environ["TORCHINDUCTOR_CACHE_DIR"]


with _without_a_cache():
    _forwards: Any = importlib.import_module(f"{__name__}.forwards")
    _kit = _forwards.Kit.read(_here)
_kit.home = f"{__name__}:_kit"  # A pickled model names the package, which has the libraries.
_library = importlib.import_module(f"{__name__}.operators").register(_here, _kit.graphs)
apply, revert, counts, refresh = _kit.apply, _kit.revert, _forwards.counts, _forwards.refresh
