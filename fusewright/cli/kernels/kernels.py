"""List or remove the model-written kernels that are kept for torch.compile and optimize-model."""

import argparse
from typing import Any

from agent_runtime.units import counted
from fusewright.cli.tables import table
from fusewright.terminal import Terminal, plain
from orchestrator.storage.kernel_store import Damaged, Kept, KernelStore

_COLUMNS = ("id", "problem", "inputs", "target", "options", "speedup", "run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--remove", nargs="+", metavar="ID", help="remove these kernels; the runs that made them keep their copies")
    add("--remove-all", action="store_true", help="remove every kept kernel")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    store = KernelStore()
    if args.remove or args.remove_all:
        store.remove(names := list(dict.fromkeys(args.remove or store.ids())))
        terminal.result({"removed": names}, plain(f"Removed {counted(len(names), 'kernel')}."))
        return 0
    entries = store.entries()
    kept = [_described(entry) for entry in entries if isinstance(entry, Kept)]
    damaged = [{"id": entry.id, "fault": entry.fault} for entry in entries if isinstance(entry, Damaged)]
    rows = [[_cell(each[column]) for column in _COLUMNS] for each in kept]
    shown = [table(("id", "problem", "inputs", "target", "options", "over eager", "run"), rows)] if kept else []
    faults = [plain(f"{each['id']} is never run, because {each['fault']}.") for each in damaged]
    where = plain(f"{counted(len(kept), 'kernel')} in {store.folder}", "dim")
    terminal.result({"folder": str(store.folder), "kernels": kept, "damaged": damaged}, *shown, *faults, where)
    return 0


def _described(kept: Kept) -> dict[str, Any]:
    receipt, timing = kept.receipt, kept.receipt.timing
    is_timed = timing and not timing.is_inconclusive
    return {
        "id": kept.id,
        "problem": receipt.problem,
        "inputs": list(receipt.input_shapes),
        "target": receipt.machine.target,
        "options": [name for name in ("freeze", "tf32", "backward") if getattr(receipt, name)],
        "speedup": str(timing.baselines["eager"].speedup) if timing and is_timed else None,
        "run": receipt.run_id,
    }


def _cell(value: str | list[str] | None) -> str:
    return ", ".join(value) if isinstance(value, list) else value or ""
