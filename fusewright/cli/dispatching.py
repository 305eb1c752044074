"""Reads the command line, runs its command, and reports how that failed."""

import _thread
import argparse
import contextlib
import shlex
import sys
import threading
from pathlib import Path
from typing import NoReturn

from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.telemetry.local import airgapped
from agent_runtime.version import VERSION
from fusewright.cli.command import Command
from fusewright.cli.kernels import analyze, bench, doctor, kernels, optimize, optimize_model, pack, resume, verify
from fusewright.cli.stack import agents, api, approvals, backups, fleet, mcp, messages, runner, runs, status, up
from fusewright.exit_codes import INTERRUPTED
from fusewright.terminal import Terminal

COMMANDS = (
    Command.of(optimize),
    optimize_model.COMMAND,
    *map(Command.of, (verify, pack, analyze, bench, resume, runs, kernels, doctor, up, runner, status)),
    *messages.COMMANDS,
    *agents.COMMANDS,
    *approvals.COMMANDS,
    *fleet.COMMANDS,
    *backups.COMMANDS,
    *map(Command.of, (api, mcp)),
)
_LONG = ("optimize", "verify", "bench", "resume")
"""The commands whose silences the terminal breaks. `optimize_model` does that by itself."""
EXIT_CODES = "exit codes: 0 verified or unchanged, 1 rejected or no kernel, 2 bad input, 3 cannot be decided here"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="fusewright", description="Turn PyTorch code into a faster kernel, and prove it.", epilog=EXIT_CODES
    )
    top.add_argument("--version", action="version", version=f"fusewright {VERSION}")
    choices = top.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for command in COMMANDS:
        # With abbreviations, every new flag could break someone's script.
        own = choices.add_parser(
            command.name, help=command.help, description=command.help, epilog=EXIT_CODES, allow_abbrev=False
        )
        command.add_arguments(own)
        own.add_argument("--json", action="store_true", help="print one JSON document; progress goes to stderr")
        own.set_defaults(run=command.run)
    return top


def _parsed(words: list[str]) -> argparse.Namespace:
    """Parses the command line. argparse alone takes a message's words only if no option comes before them."""
    top = parser()
    args, rest = top.parse_known_args(words)
    if isinstance(getattr(args, "message", None), list) and not any(word.startswith("-") for word in rest):
        args.message += rest
    elif rest:
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    args.command_line = shlex.join(["fusewright", *words])
    return args


def dispatch(words: list[str]) -> int:
    terminal = Terminal(as_json="--json" in words)
    earlier = sys.unraisablehook

    def keep_interrupts(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser or a weak reference's callback."""
        if isinstance(lost.exc_value, KeyboardInterrupt):
            threading.Timer(0.01, _thread.interrupt_main).start()
        else:
            earlier(lost)

    sys.unraisablehook = keep_interrupts
    try:
        args = _parsed(words)
        given = [each for value in vars(args).values() for each in (value if isinstance(value, list) else [value])]
        terminal.file_names = [part for each in given if isinstance(each, Path) for part in each.parts]
        narrating = terminal.narrator if args.command in _LONG else contextlib.nullcontext()
        with terminal, narrating, airgapped(getattr(args, "airgap", False)):
            return int(args.run(args, terminal))
    except BaseException as error:
        if interrupt := _interrupt_behind(error):
            terminal.fail("Interrupted", "; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
            return INTERRUPTED
        if not isinstance(error, FusewrightError):
            raise
        notes = getattr(error, "__notes__", ())
        terminal.fail(type(error).__name__, "; ".join([str(error).rstrip("."), *notes]) if notes else str(error))
        return error.exit_code
    finally:
        sys.unraisablehook = earlier


def _interrupt_behind(error: BaseException | None) -> KeyboardInterrupt | None:
    """Ctrl-C during an import can come out as an `ImportError` or a `RuntimeError`."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = None if isinstance(error, FusewrightError) else error.__cause__ or error.__context__
    return error
