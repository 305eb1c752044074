"""The kernels that LLMs have won, each in a folder of its own, for the back end and `optimize_model` to use.

Memory (`recall`) gives a later run of the same problem a head start, and that run verifies what it recalls. What is
kept here runs without the gates, so every file is held to the hash that it had when it passed them.
"""

import json
import shutil
from dataclasses import dataclass

from agent_runtime.contracts.base import Contract
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Inspection, normalised, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError, NotFoundError
from agent_runtime.files import write_whole
from agent_runtime.process import home
from orchestrator.os_errors import reported_as
from orchestrator.storage.recall import key_of

KERNEL, RECEIPT, SUBJECT, HASHES = "kernel.py", "receipt.json", "graph.json", "hashes.json"
ID_LENGTH = 12


class Subject(Contract):
    """What a kernel was verified against."""

    version: int = 1
    graph: Graph
    skeleton: str = ""
    """For a live module, its `LiveModule.skeleton`."""


@dataclass(frozen=True)
class Kept:
    id: str
    source: str
    receipt: Receipt
    subject: Subject

    @property
    def label(self) -> str:
        return f"the kept kernel {self.id} (for {self.receipt.problem})"

    @property
    def time_ms(self) -> float | None:
        timing = self.receipt.timing
        return timing.kernel_ms.median if timing and not timing.contention else None


@dataclass(frozen=True)
class Damaged:
    id: str
    fault: str

    def __str__(self) -> str:
        return f"the kept kernel {self.id} is never run, because {self.fault}; `fusewright kernels` lists it"


def is_won(receipt: Receipt) -> bool:
    """Whether an LLM wrote the kernel for PyTorch, and it passed the gates on the hardware that it is for."""
    is_verified = receipt.outcome in ("kernel", "partial") and receipt.evidence == "measured"
    return is_verified and receipt.author == "model" and receipt.framework == "torch"


class KernelStore:
    def __init__(self) -> None:
        self.folder = home() / "kernels"

    def keep(self, inspection: Inspection, source: str, receipt: Receipt) -> str | None:
        """Stores a kernel that `is_won`, unless a faster one has its key. Returns its id if it is now in the store.
        Raises `OSError`."""
        if not is_won(receipt) or sha256(source) != receipt.kernel_sha256:
            return None
        live = inspection.prepared.problem.live
        subject = Subject(graph=inspection.graph, skeleton=live.skeleton if live else "")
        new = Kept(id_of(inspection), source, receipt, subject)
        old = self.read(new.id)
        if isinstance(old, Kept) and _is_faster(old, new):
            return new.id if old.source == source else None
        files = {KERNEL: source, RECEIPT: receipt.model_dump_json(indent=2) + "\n", SUBJECT: subject.model_dump_json()}
        hashes = json.dumps({name: sha256(normalised(text)) for name, text in files.items()}, indent=2) + "\n"
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        (self.folder / new.id).mkdir(exist_ok=True)
        write_whole(self.folder / new.id, files | {HASHES: hashes})
        return new.id

    def ids(self) -> list[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir() if path.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def entries(self) -> list[Kept | Damaged]:
        with reported_as(f"cannot read {self.folder}"):
            return [self.read(name) for name in self.ids()]

    def read(self, name: str) -> Kept | Damaged:
        texts = {}
        for file in (HASHES, KERNEL, RECEIPT, SUBJECT):
            try:
                texts[file] = normalised((self.folder / name / file).read_text(encoding="utf-8", errors="replace"))
            except OSError as error:
                return Damaged(name, f"its {file} cannot be read ({error.strerror})")
        try:
            hashes = dict(json.loads(texts.pop(HASHES)))
        except (ValueError, TypeError):
            return Damaged(name, f"its {HASHES} is damaged")
        if changed := [file for file, text in texts.items() if hashes.get(file) != sha256(text)]:
            return Damaged(name, f"its {changed[0]} has changed since it was verified")
        try:
            receipt, subject = Receipt.model_validate_json(texts[RECEIPT]), Subject.model_validate_json(texts[SUBJECT])
        except ValueError:
            return Damaged(name, "this release cannot read it")
        if subject.version != 1:
            return Damaged(name, "a later release stored it")
        if not is_won(receipt) or sha256(texts[KERNEL]) != receipt.kernel_sha256:
            return Damaged(name, f"its {KERNEL} is not one that its receipt verifies")
        return Kept(name, texts[KERNEL], receipt, subject)

    def remove(self, names: list[str]) -> None:
        """Removes all of them, or none if one is unknown."""
        if unknown := [name for name in names if name not in self.ids()]:
            raise NotFoundError(f"no kernel is kept as {unknown[0][:100]!r}; `fusewright kernels` lists the ids")
        for folder in (self.folder / name for name in dict.fromkeys(names)):
            try:
                if folder.is_symlink():
                    folder.unlink()
                else:
                    shutil.rmtree(folder)
            except OSError as error:
                raise InputError(f"cannot remove {folder}: {error.strerror}") from None


def id_of(inspection: Inspection) -> str:
    return key_of(inspection).digest[:ID_LENGTH]


def _is_faster(old: Kept, new: Kept) -> bool:
    """Only quiet timings on one kind of machine can say so."""
    if old.time_ms is None or new.time_ms is None or old.receipt.machine.kind != new.receipt.machine.kind:
        return False
    return old.time_ms < new.time_ms
