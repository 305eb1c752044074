"""Commands that back a stack's data up, and restore it."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agent_runtime.bus.connection import BusError, Connection
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.process import home
from agent_runtime.units import counted
from fusewright.cli.command import Command
from fusewright.cli.options import path
from fusewright.cli.redis_options import add_redis_options, redis_url_from
from fusewright.terminal import Terminal, plain
from orchestrator.os_errors import reported_as
from orchestrator.settings import BACKUP_URL
from orchestrator.storage.backup import back_up
from orchestrator.storage.restore import restore

STREAM = Path("-")


def _arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=path, metavar="FILE", help="such as stack.jsonl.gz; - is the standard stream")
    parser.add_argument("--data", type=path, metavar="DIR", help="that of a running `fusewright up`")
    add_redis_options(parser, f"with the `backup` user's password (default: {BACKUP_URL}, else the local stack's)")


@contextlib.contextmanager
def _connected(args: argparse.Namespace) -> Iterator[Connection]:

    stored = (args.data or home() / "stack") / "secrets/backup.url"
    with reported_as(f"cannot read {stored}", "start `fusewright up`, or give --data or --redis-url"):
        url = (None if args.data and not args.redis_url else redis_url_from(args, BACKUP_URL)) or stored.read_text()
    (connection := Connection(url)).check_access()
    try:
        yield connection
    except BusError as error:
        raise UndecidedError(f"Redis failed part of the way, and it is safe to try again: {error}") from None


def _backup(args: argparse.Namespace, terminal: Terminal) -> int:

    if args.file == STREAM and (args.json or sys.stdout.isatty()):
        raise InputError("a backup is binary, and needs the standard output to itself; with Compose, use `exec -T`")
    with _connected(args) as connection:
        if args.file == STREAM:
            terminal.log("backup", _held(back_up(connection, sys.stdout.buffer)))
            return 0
        with reported_as(f"cannot write {args.file}"):
            counts = _back_up_to(args.file, connection)
    terminal.result({"file": str(args.file), "keys": counts}, plain(f"Wrote {args.file}: {_held(counts)}."))
    return 0


def _back_up_to(path: Path, connection: Connection) -> Counter[str]:
    """Only its owner can read the file, and it replaces an earlier one only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backup-") as folder:
        with open(os.open(staged := Path(folder, "new"), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            counts = back_up(connection, file)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    return counts


def _restore(args: argparse.Namespace, terminal: Terminal) -> int:

    name = "the standard input" if args.file == STREAM else str(args.file)
    with _connected(args) as connection, contextlib.ExitStack() as files:
        copy = files.enter_context(tempfile.TemporaryFile())  # It is read more than once.
        with reported_as(f"cannot read {name}"):
            given = sys.stdin.buffer if args.file == STREAM else files.enter_context(args.file.open("rb"))
            shutil.copyfileobj(given, copy)
        held, added, messages = restore(connection, copy, name)
    told = f"Restored {_held(added)}, and {counted(messages, 'message')} still to be answered."
    told = told if added or messages else "Nothing was restored."
    if held != added:
        told += f" Already there: {_held(held - added)}."
    terminal.result({"keys": held, "added": added, "messages": messages}, plain(told))
    return 0


def _held(counts: Counter[str]) -> str:
    return f"{counted(counts['run'], 'run')} in {counted(counts.total(), 'key')}"


COMMANDS = (
    Command("backup", "Write all that a stack has stored to one file, while it runs.", _arguments, _backup),
    Command("restore", "Add what a backup holds to a stack. Nothing that is there is lost.", _arguments, _restore),
)
