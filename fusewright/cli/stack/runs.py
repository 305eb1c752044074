"""List runs, or show one's trace: a stack's if one is named or up, else this machine's own."""

import argparse
from typing import Any

from fusewright.cli.tables import table
from fusewright.terminal import Terminal
from fusewright.transport import Stack, add_url, named_stack
from orchestrator.api.history import DiskHistory
from orchestrator.api.operations.runs import RunDetail, get_run, list_runs
from orchestrator.settings import runs_folder
from orchestrator.storage.run_folder import RunFolder, find_run

LISTED = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", nargs="?", metavar="RUN", help="show this run's trace")
    add("--local", action="store_true", help="the runs of `optimize` and `bench`, even if a stack is up")
    add_url(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    stack = Stack.find(args.url) if named_stack(args.url) and not args.local else None
    if args.id:
        detail = stack.call(get_run, {"run_id": args.id}) if stack else _local_detail(find_run(runs_folder(), args.id))
        events = [(e["timestamp"], e["sender"], e["recipient"], _gist(e)) for e in detail["trace"]]
        terminal.result(detail, table(("time", "from", "to", "message"), events), _table([detail["summary"]]))
    else:
        page = (
            stack.call(list_runs, {"limit": LISTED})
            if stack
            else list_runs.function(DiskHistory(), 0, LISTED).model_dump()
        )
        terminal.result(page, _table(page["items"]))
    return 0


def _table(summaries: list[dict[str, str]]) -> Any:
    columns = ("id", "problem", "state", "detail")
    return table(columns, ([summary[column] for column in columns] for summary in summaries))


def _gist(envelope: dict[str, Any]) -> str:
    about = envelope["payload"].get("message") or envelope["payload"].get("tool")
    return f"{envelope['payload_type']}: {about}" if about else str(envelope["payload_type"])


def _local_detail(folder: RunFolder) -> dict[str, Any]:
    return RunDetail(summary=folder.summary(), trace=folder.trace()).model_dump()
