"""The `fusewright` command."""

import argparse
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.version import VERSION
from fusewright.commands import (
    agents,
    analyze,
    api,
    approvals,
    backups,
    bench,
    doctor,
    fleet,
    mcp,
    messages,
    optimize,
    optimize_model,
    resume,
    runner,
    runs,
    status,
    up,
    verify,
)
from fusewright.commands.command import Command
from fusewright.terminal import Terminal

COMMANDS = (
    Command.of(optimize),
    optimize_model.COMMAND,
    *map(Command.of, (verify, analyze, bench, resume, runs, doctor, up, runner, status)),
    *messages.COMMANDS,
    *agents.COMMANDS,
    *approvals.COMMANDS,
    *fleet.COMMANDS,
    *backups.COMMANDS,
    *map(Command.of, (api, mcp)),
)
INTERRUPTED = 130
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
    """argparse takes a message's words only if no option comes before them."""
    top = parser()
    args, rest = top.parse_known_args(words)
    if isinstance(getattr(args, "message", None), list) and not any(word.startswith("-") for word in rest):
        args.message += rest
    elif rest:
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    args.command_line = shlex.join(["fusewright", *words])
    return args


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    terminal = Terminal(as_json="--json" in words)
    # Being told to stop is handled like Ctrl-C.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        args = _parsed(words)
        with terminal:
            return int(args.run(args, terminal))
    except FusewrightError as error:
        terminal.fail(
            type(error).__name__,
            "; ".join([str(error).rstrip("."), *notes]) if (notes := getattr(error, "__notes__", ())) else str(error),
        )
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        terminal.fail("Interrupted", "; ".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier)
