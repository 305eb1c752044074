"""Reads a kernel's folder, and refuses one that its receipt does not vouch for. It runs none of its code."""

import ast
import contextlib
import hashlib
import keyword
import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from agent_runtime.contracts.base import explain
from agent_runtime.contracts.packing import Example
from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Problem, sha256
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.errors import InputError
from fusewright.pack.entries import RESERVED
from fusewright.pack.example import EXAMPLE, PICKLE, PYTHON
from gpu_runner.problem.imports.finding import Search, find_imports
from gpu_runner.problem.source import parse, read_source
from orchestrator.settings import runs_folder
from orchestrator.storage.run_folder import RunFolder
from orchestrator.workflow.drivers.files import KERNEL, RECEIPT

_REFERENCE = re.compile(r"^# The reference, which also serves every call.*\n", re.MULTILINE)
_REFUSED = {
    "unchanged": "no kernel beat PyTorch, so its kernel.py is only the reference",
    "failed": "every attempt failed",
    "unverified": "its kernel's values were never checked",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    folder: Path
    source: str
    receipt: Receipt
    receipt_text: str
    problem: Problem
    example: Example | None = None
    """What the Python API left, if the kernel is from there."""
    files: dict[str, str] = field(default_factory=dict)
    """The user's own files that its reference imports."""

    @property
    def is_function(self) -> bool:
        return bool(self.problem.live and self.problem.live.graph.is_function)


def read_kernel(folder: Path, name: str | None = None) -> Kernel:
    for needed in (RECEIPT, KERNEL):
        if not (folder / needed).is_file() and (needed == RECEIPT or _receipt(folder).outcome != "failed"):
            found = f"has no {needed}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {found}; give the folder that `fusewright optimize --out` wrote")
    receipt = _receipt(folder)
    if why := _REFUSED.get(receipt.outcome):
        raise InputError(f"{folder} has nothing to pack: its outcome is `{receipt.outcome}`, as {why}")
    source = read_source(folder / KERNEL)
    if sha256(source) != receipt.kernel_sha256:
        raise InputError(
            f"{folder / KERNEL} is not the kernel that its receipt is for, so it has been edited or replaced. "
            "`fusewright optimize PROBLEM.py --from kernel.py` gives an edited kernel a receipt of its own"
        )
    if receipt.framework != "torch":
        label = FRAMEWORK_LABELS.get(receipt.framework, receipt.framework)
        raise InputError(f"{folder} has a kernel for {label}, and only PyTorch's can be packed")
    if receipt.dsl not in ("cpp", "triton"):
        raise InputError(f"{folder} has a {receipt.dsl} kernel, and only C++ and Triton kernels can be packed")
    name = _checked(name) if name is not None else _default_name(folder, receipt)
    text = read_source(folder / RECEIPT)
    if reference := _reference_in(source):
        modes = receipt.model_dump(include={"eval", "tf32", "freeze", "backward", "dsl"})
        target = receipt.machine.aim.target if receipt.dsl == "triton" else None
        files = _own_files(folder, source, receipt)
        problem = Problem(source=reference, filename=receipt.problem, target=target, files=files, **modes)
        return Kernel(name, folder, source, receipt, text, problem, files=files)
    example = _example(folder, receipt)
    return Kernel(name, folder, source, receipt, text, example.problem, example, example.files)


def _receipt(folder: Path) -> Receipt:
    try:
        receipt = Receipt.model_validate_json(read_source(folder / RECEIPT))
    except ValidationError as error:
        raise InputError(f"{folder / RECEIPT} is not a kernel's receipt: {explain(error)}") from None
    if receipt.version > 1:
        raise InputError(f"{folder / RECEIPT} is from a later Fusewright; upgrade to read it")
    return receipt


def _reference_in(source: str) -> str | None:
    """Cuts the problem out of kernel.py. It lies between our own comment and an LLM's code or the guards."""
    if not (start := _REFERENCE.search(source)):
        return None
    rest = source[start.end() :]
    ends = [*re.finditer(r"(?m)^# The LLM's code\.$", rest)][:1] or [*re.finditer(r"(?m)^def _fits_*\(", rest)][-1:]
    futures = [s for s in parse(source, KERNEL).body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
    return "\n".join([*map(ast.unparse, futures), rest[: ends[0].start()].strip(), ""]) if ends else None


def _own_files(folder: Path, source: str, receipt: Receipt) -> dict[str, str]:
    """Finds the user's modules as they were when the kernel was verified: in its run, or else where they are now."""
    if not receipt.imports:
        return {}
    found = find_imports(source, Search.here().then(Search.around(folder / KERNEL))).files
    with contextlib.suppress(InputError):
        problem = RunFolder.open(runs_folder() / receipt.run_id).run.problem
        found |= problem.files | problem.kernel_files
    for path, digest in receipt.imports.items():
        if path not in found:
            raise InputError(f"{folder / KERNEL} imports {path}; run this from the folder that holds that")
        if sha256(found[path]) != digest:
            raise InputError(f"{path} has changed since {folder / KERNEL} was made from it; optimize it again")
    return {path: found[path] for path in receipt.imports}


def _example(folder: Path, receipt: Receipt) -> Example:
    again = "Call fusewright.optimize(..., out=...) again"
    try:
        example = Example.model_validate_json(read_source(folder / EXAMPLE)) if (folder / EXAMPLE).exists() else None
        with (folder / PICKLE).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValidationError):
        example = None
    if not (example and example.problem.live):
        raise InputError(
            f"{folder / KERNEL} holds no reference, and there is no {EXAMPLE} and {PICKLE} beside it, so it cannot be "
            f"verified as packed. {again}, or pack a kernel that `fusewright optimize` wrote"
        )
    if (example.kernel_sha256, example.pickle_sha256) != (receipt.kernel_sha256, digest):
        raise InputError(f"{folder / PICKLE} is not the example that this kernel was made for. {again}")
    if example.python != PYTHON:
        raise InputError(f"{folder / PICKLE} was written by Python {example.python}, so pack it with that release")
    live = example.problem.live.model_copy(update={"path": str((folder / PICKLE).absolute())})
    return example.model_copy(update={"problem": example.problem.model_copy(update={"live": live})})


def _is_usable(name: str) -> bool:
    is_word = bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)) and not keyword.iskeyword(name)
    return is_word and name not in RESERVED


def _checked(name: str) -> str:
    if not _is_usable(name):
        rule = f"use a Python name that starts with a letter and is none of {', '.join(RESERVED)}"
        raise InputError(f"{name!r} cannot name a kernel: {rule}")
    return name


def _default_name(folder: Path, receipt: Receipt) -> str:
    """Takes the problem's name, or the folder's if that says nothing."""
    own = receipt.problem.removesuffix(".py").rpartition(":")[2]
    for text in (own if own.lower() not in ("problem", "model") else "", folder.resolve().name, own):
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).lstrip("_0123456789").rstrip("_").lower()
        if _is_usable(name):
            return name
    raise InputError(f"the kernel in {folder} needs a name; give it as NAME={folder}")
