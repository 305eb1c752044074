"""Leaves beside the Python API's kernel what packing it needs: the module or function, and its example calls."""

import hashlib
import shutil
from pathlib import Path

from agent_runtime.contracts.packing import Example
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.files import write_whole
from orchestrator.os_errors import reported_as

EXAMPLE, PICKLE = "fusewright_example.json", "fusewright_example.pickle"


def keep_example(original: object, problem: Problem, receipt: Receipt, out: Path) -> None:
    if not problem.live or receipt.outcome not in ("kernel", "partial"):
        return
    with reported_as(f"cannot write to {out}"):
        shutil.copyfile(problem.live.path, out / PICKLE)
        with (out / PICKLE).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        live = problem.live.model_copy(update={"path": PICKLE})
        kept = problem.model_copy(update={"live": live, "start_from": None})
        example = Example(kernel_sha256=receipt.kernel_sha256, pickle_sha256=digest, problem=kept)
        write_whole(out, {EXAMPLE: example.model_dump_json() + "\n"})
