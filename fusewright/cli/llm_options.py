"""The options that say which LLMs a run uses, and what it may spend."""

import argparse
import contextlib
import math
import re
from typing import Any

from agent_runtime.errors import InputError
from fusewright.cli.options import path, seconds


def add_run_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that a run takes on a stack too, whose own settings name the providers."""
    add = parser.add_argument_group("the search", "What language models may spend on one problem.").add_argument
    add("--airgap", action="store_true", help="use only the rules policies: no model and no network")
    add("--fresh", action="store_true", help="start from no kernel that an earlier run found")
    add("--attempts", type=int, metavar="N", help="the most kernels that models write (default 6)")
    add("--parallel", type=int, metavar="N", help="how many at a time (default 2)")
    add("--max-tool-calls", type=int, metavar="N", help="on the workbench, for each attempt (default 30; 0 for none)")
    add("--max-tokens", type=_count, metavar="N", help="such as 200k (default 1M)")
    add("--max-usd", type=_dollars, metavar="USD", help="for each problem (default 5)")
    add("--max-time", type=seconds, metavar="S", help="for the search and its gates (default 1800)")


def add_llm_options(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    add = parser.add_argument_group("models", "Used once you name a provider: see docs/models.md.").add_argument
    add("--provider", action="append", metavar="NAME", help="anthropic, openai, local or relay; repeat for a ladder")
    add("--model", metavar="NAME", help="the first provider's model, at every level")
    add("--level", action="append", default=[], metavar="AGENT=LEVEL", help="complex, standard or fast; repeatable")
    add("--local-url", metavar="URL", help="use this server, such as http://localhost:11434/v1")
    add("--relay", type=path, metavar="DIR", help="write each request to this folder, and wait for a reply file")
    add("--record", type=path, metavar="DIR", help="keep every request and reply")
    add("--replay", type=path, metavar="DIR", help="take the replies from a recording, with no provider")
    add("--stream", action=argparse.BooleanOptionalAction, help="stream the replies (the default)")
    add("--skills", type=path, action="append", metavar="DIR", help="a folder of your own skills; repeatable")


def add_suite_option(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--max-suite-usd", type=_dollars, metavar="USD", help=f"for all the {what} (default 25)")


def budget_flags(args: argparse.Namespace) -> dict[str, float]:
    """Returns the limits that were given, by their names in a `SearchBudget`."""
    limits = {"attempts": args.attempts, "parallel": args.parallel, "tool_calls": args.max_tool_calls}
    limits |= {"tokens": args.max_tokens, "usd": args.max_usd, "seconds": args.max_time}
    return {name: limit for name, limit in limits.items() if limit is not None}


def llm_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags by the settings' dotted names. Paths are absolute, as the run may be resumed elsewhere."""
    implied = [name for name, given in (("local", args.local_url), ("relay", args.relay)) if given]
    flags = {
        "ladder": ",".join(args.provider or implied) or None,
        "model": args.model,
        "providers.local.url": args.local_url,
        "providers.relay.folder": args.relay and str(args.relay.absolute()),
        "record": args.record and str(args.record.absolute()),
        "replay": args.replay and str(args.replay.absolute()),
        "stream": args.stream,
        "skills": args.skills and [str(folder.absolute()) for folder in args.skills],
        **{f"budget.{name}": limit for name, limit in budget_flags(args).items()},
    }
    for text in args.level:
        agent, equals, level = text.partition("=")
        if not equals:
            raise InputError(f"--level takes AGENT=LEVEL, such as planner=fast, not {text!r}")
        flags[f"levels.{agent.strip()}"] = level.strip()
    return {name: value for name, value in flags.items() if value is not None}


def _count(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([km]?)", re.sub(r"[_ ]|,(?=\d{3})", "", text.lower()))):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count, such as 50000 or 200k")
    return int(float(found[1]) * {"": 1, "k": 1e3, "m": 1e6}[found[2]])


def _dollars(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (usd := float(text.strip().removeprefix("$"))) < math.inf:
            return usd
    raise argparse.ArgumentTypeError(f"{text!r} is not an amount above zero, such as 2.50")
