"""Writes the exported folder without losing anyone's work, and loads it."""

import contextlib
import runpy
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.whole_model import ModelReceipt
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole
from fusewright.model.layers.binding import binding, bindings_file
from fusewright.model.survey import Candidate

RECEIPT, EARLIER = "receipt.json", "earlier"
_COPIED = {"__init__.py": "entry.py", "swaps.py": "swaps.py"}


@dataclass(frozen=True)
class BuiltKernel:
    candidate: Candidate
    kernel: str
    receipt: Receipt


def files_for(kernels: Sequence[BuiltKernel]) -> dict[str, str]:
    files = {name: Path(__file__).with_name(own).read_text(encoding="utf-8") for name, own in _COPIED.items()}
    groups = [(made.candidate.group, made.candidate.part.problem) for made in kernels]
    files["bindings.py"] = bindings_file((g.name, binding(g.name, g.sites, problem)) for g, problem in groups)
    for made in kernels:
        name = made.candidate.group.name
        files[f"{name}/problem.py"], files[f"{name}/kernel.py"] = made.candidate.part.source, made.kernel
        files[f"{name}/{RECEIPT}"] = made.receipt.model_dump_json(indent=2) + "\n"
    return files


def earlier_files(folder: Path) -> list[Path]:
    """Returns the files of an earlier export. Raises `InputError` if replacing them would lose someone's work."""
    listed: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        listed = ModelReceipt.model_validate_json((folder / RECEIPT).read_bytes()).files
    ours = [folder / RECEIPT] if listed else []
    at_risk = [*(folder / name for name in (RECEIPT, "bindings.py", *_COPIED)), *folder.glob("*_[0-9]*/*")]
    for path in at_risk:
        name = path.relative_to(folder).as_posix()
        if path.name in (RECEIPT, "kernel.py", "problem.py", "bindings.py", *_COPIED) and path.exists():
            if path not in ours and not (path.is_file() and _digest(path) == listed.get(name)):
                what = "has been edited" if name in listed else "is not from an earlier export"
                raise InputError(f"{path} {what}, and would be overwritten; choose another folder")
            ours.append(path)
    return ours


def keep_earlier(folder: Path, files: Mapping[str, str]) -> Path | None:
    """Copies the earlier export, whole and still importable, if `files` would replace or drop one of its kernels."""
    try:
        found = {file.relative_to(folder).as_posix(): file.read_text("utf-8") for file in earlier_files(folder)}
        if not any(_is_lost(name, text, files.get(name)) for name, text in found.items() if "/" in name):
            return None
    except OSError as error:
        raise InputError(f"cannot read the earlier export in {folder}: {error.strerror}") from None
    write(copy := folder / EARLIER / f"export_{sha256(found[RECEIPT])[:8]}", found)
    return copy


def _is_lost(name: str, text: str, replacement: str | None) -> bool:
    """Whether replacing this file loses something. A receipt counts only if it records paid work by LLMs."""
    if text == replacement:
        return False
    return not name.endswith(RECEIPT) or bool(Receipt.model_validate_json(text).search)


def _digest(path: Path) -> str:
    return sha256(path.read_text(encoding="utf-8", errors="replace"))


def write(folder: Path, files: Mapping[str, str]) -> None:
    stale = [path for path in earlier_files(folder) if path.relative_to(folder).as_posix() not in files]
    places = dict.fromkeys(sorted((Path(name).parent for name in files), reverse=True))  # The top one comes last.
    try:
        for place in places:
            (folder / place).mkdir(parents=True, exist_ok=True)
            write_whole(folder / place, {Path(n).name: text for n, text in files.items() if Path(n).parent == place})
        for path in stale:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                path.parent.rmdir()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def load(folder: Path) -> Any:
    return types.SimpleNamespace(**runpy.run_path(str(folder / "__init__.py")))
