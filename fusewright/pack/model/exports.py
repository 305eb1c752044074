"""Reads a model's exported folder, and refuses one that cannot be packed as its receipt describes it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.whole_model import ModelReceipt
from agent_runtime.errors import InputError

RECEIPT, MANIFEST = "receipt.json", "graphs.json"
_AGAIN = "export the model again with `fusewright optimize-model` or `optimize_model`, and pack that folder"


@dataclass(frozen=True)
class Export:
    receipt: ModelReceipt
    files: dict[str, str]
    graphs: list[dict[str, Any]]
    """The manifest's entry for each graph that has kernels."""


def is_export(folder: Path) -> bool:
    """The exports of early releases have no manifest of graphs, but all have a receipt with swaps."""
    try:
        return (folder / MANIFEST).exists() or "swaps" in json.loads((folder / RECEIPT).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def read_export(folder: Path) -> Export:
    text = _text(folder, RECEIPT)
    try:
        receipt = ModelReceipt.model_validate_json(text)
    except ValueError:
        raise InputError(f"{folder / RECEIPT} is not a whole model's receipt; {_AGAIN}") from None
    if receipt.outcome == "unchanged":
        raise InputError(f"{folder} has nothing to pack, since its model was left unchanged: {receipt.summary}")
    if not any(re.fullmatch(r"graph_\d+\.json", name) for name in receipt.files):
        lacks = "does not describe its graphs, so their libraries could not be verified"
        raise InputError(f"{folder} was exported by Fusewright {receipt.fusewright} and {lacks}; {_AGAIN}")
    files = {name: _text(folder, name) for name in receipt.files}
    for name, digest in receipt.files.items():
        if sha256(files[name]) != digest:
            raise InputError(f"{folder / name} has been edited, so the receipt no longer holds; undo that, or {_AGAIN}")
    graphs = [entry for entry in json.loads(files[MANIFEST])["graphs"] if entry["kernels"] is not None]
    return Export(receipt, files | {RECEIPT: text}, graphs)


def default_name(folder: Path) -> str:
    """The package is imported as the folder was, if that was named for it, as `my_kernels` is."""
    own = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).lstrip("_0123456789").rstrip("_") or "model"
    return own if own.endswith("kernels") and own != "kernels" else f"{own}_kernels"


def _text(folder: Path, name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise InputError(f"{folder / RECEIPT} lists {name!r}, which is outside its folder")
    try:
        return (folder / name).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {folder / name}: {error.strerror}; restore it, or {_AGAIN}") from None
