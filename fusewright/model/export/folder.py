"""Writes the exported folder without losing anyone's work."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_runtime.contracts.problem import sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.whole_model import ModelReceipt
from agent_runtime.errors import InputError
from agent_runtime.files import write_whole
from fusewright.backend import training_call
from fusewright.backend.kept import kept_call
from fusewright.backend.kept.kept_call import KeptCall
from fusewright.model.export.forwards import MANIFEST, VERSION, Kit
from fusewright.model.export.graphs import Graph, Program

RECEIPT, EARLIER = "receipt.json", "earlier"
WRITING = ".writing.json"
"""While an export is being written, this has the hashes that its files may have, in case the write is killed."""
_COPIED = {name: Path(__file__).with_name(name) for name in ("forwards.py", "graphs.py", "differences.py")}
_COPIED |= {"__init__.py": Path(__file__).with_name("entry.py"), "training_call.py": Path(training_call.__file__)}
_COPIED["kept_call.py"] = Path(kept_call.__file__)
_GENERATED = (
    "graph_[0-9]*.py",
    "graph_[0-9]*.json",
    "kept_*/kernel.py",
    "kept_*/binding_*.py",
    *(f"*_[0-9]*/{name}" for name in ("problem.py", "kernel.py", RECEIPT)),
)


def files_for(kit: Kit | None) -> dict[str, str]:
    """Returns the code, the graphs and their manifest. Without a kit, the folder's `apply` does nothing."""
    files = {name: own.read_text(encoding="utf-8") for name, own in _COPIED.items()}
    files["graphs.py"] = (
        files["graphs.py"]
        .replace("from fusewright.backend.kept.", "from .")
        .replace("from fusewright.backend.", "from .")
    )
    graphs, sites, layers = (kit.graphs, kit.sites, kit.layers) if kit else ([], {}, {})
    manifest = {"version": VERSION, "sites": sites, "graphs": list(map(_entry, graphs)), "layers": layers}
    files[MANIFEST] = json.dumps(manifest, indent=1) + "\n"
    files |= {f"{each.name}_backward.py": each.backward.source for each in graphs if each.program and each.backward}
    files |= {f"{each.name}.json": each.describe() for each in graphs if each.program and each.describe}
    for call in (call for graph in graphs for call in _kept(graph).values()):
        files |= dict(zip(_files_of(call), (call.source, call.binding_source), strict=True))
    return files | {f"{graph.name}.py": graph.program.source for graph in graphs if graph.program}


def _entry(graph: Graph) -> dict[str, Any]:
    entry = {name: getattr(graph, name) for name in ("name", "digest", "guards", "positions", "updated", "has_dropout")}
    entry["traits"] = graph.traits
    if not graph.program:
        return entry | {"kernels": None}
    if kept := _kept(graph):
        entry["kept"] = {place: {"files": _files_of(call), "fault": call.fault} for place, call in kept.items()}
    if graph.backward and graph.wiring:
        entry["backward"] = {"kernels": _kernels(graph.backward), "wiring": graph.wiring._asdict()}
    return entry | {"kernels": _kernels(graph.program)}


def _kept(graph: Graph) -> dict[str, KeptCall]:
    halves = filter(None, (graph.program, graph.backward)) if graph.program else ()
    return {place: call for half in halves for place, call in half.kept.items()}


def _files_of(call: KeptCall) -> list[str]:
    return [f"kept_{call.name}/kernel.py", f"kept_{call.name}/binding_{sha256(call.binding_source)[:8]}.py"]


def _kernels(program: Program) -> list[dict[str, Any]]:
    return [{"name": k.name, "weights": k.weights, "limits": k.limits} for k in program.kernels]


def earlier_files(folder: Path) -> list[Path]:
    """Returns the files of an earlier export. Raises `InputError` if replacing them would lose someone's work."""
    listed: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        listed = ModelReceipt.model_validate_json((folder / RECEIPT).read_bytes()).files
    ours, cut_short = [folder / RECEIPT] if listed else [], _being_written(folder)
    at_risk = [folder / name for name in (RECEIPT, MANIFEST, *_COPIED)]
    at_risk += [path for path in folder.glob("*.py") if path.name in listed]  # An earlier release had other files.
    for path in (*at_risk, *(path for pattern in _GENERATED for path in folder.glob(pattern))):
        name = path.relative_to(folder).as_posix()
        if path not in ours and path.exists():
            if not (path.is_file() and _digest(path) in (listed.get(name), *cut_short.get(name, ()))):
                what = "has been edited" if name in listed else "is not from an earlier export"
                raise InputError(f"{path} {what}, and would be overwritten; choose another folder")
            ours.append(path)
    return ours


def _being_written(folder: Path) -> dict[str, list[str]]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads((folder / WRITING).read_bytes()))
    return {}


def keep_earlier(folder: Path, files: Mapping[str, str]) -> Path | None:
    """Copies the earlier export, whole and still importable, if `files` would replace or drop one of its kernels."""
    try:
        found = {file.relative_to(folder).as_posix(): file.read_text("utf-8") for file in earlier_files(folder)}
        kernels = [name for name in found if "/" in name or (name.startswith("graph_") and name.endswith(".py"))]
        if RECEIPT not in found or not any(_is_lost(name, found[name], files.get(name)) for name in kernels):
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
    earlier = {path.relative_to(folder).as_posix(): path for path in earlier_files(folder)}
    stale = [path for name, path in earlier.items() if name not in files]
    places = dict.fromkeys(sorted((Path(name).parent for name in files), reverse=True))  # The top one comes last.
    try:
        hashes = {name: [_digest(path)] for name, path in earlier.items()}
        hashes |= {name: [*hashes.get(name, ()), sha256(text)] for name, text in files.items()}
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder, {WRITING: json.dumps(hashes)})
        for place in places:
            (folder / place).mkdir(parents=True, exist_ok=True)
            write_whole(folder / place, {Path(n).name: text for n, text in files.items() if Path(n).parent == place})
        for path in stale:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                path.parent.rmdir()
        (folder / WRITING).unlink()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
