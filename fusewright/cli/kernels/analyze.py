"""Find the bottleneck in profiles, counters, logs, source or receipts; or compare two runs."""

import argparse

from agent_runtime.analysis.agents.analysts import ANALYSTS, ROOT
from agent_runtime.analysis.contracts import Comparison, Explained, Narration, Options, Report
from agent_runtime.analysis.digest import Digest
from agent_runtime.analysis.readers.merging import merged, rivals
from agent_runtime.analysis.rules.routing import ROUTES
from agent_runtime.errors import InputError, UndecidedError
from agent_runtime.files import write_whole
from fusewright.analysts import answer, digests_of
from fusewright.cli.analysis_tables import show_answer
from fusewright.cli.options import path
from fusewright.terminal import Terminal
from orchestrator.os_errors import reported_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", type=path, metavar="FILE", help="one run's files or folders; with none, how to record them")
    add("--diff", action="store_true", help="compare two FILEs, the earlier first")
    add("--baseline", action="append", default=[], type=path, metavar="FILE", help="of an earlier run; repeatable")
    add("--fail-on-regression", action="store_true", help="exit with 1 if the comparison says `regressed`")
    add("--question", default="", metavar="TEXT", help="such as 'where does the time go?'; it chooses the route")
    add("--route", type=lambda text: text.lower().replace("analyze", "analyse"), choices=ROUTES, help="in its place")
    add("--agent", choices=list(ANALYSTS), default=ROOT.name, help="ask only this one")
    add("--advanced", action="store_true", help="also suggest loop pragmas for kernel source, from an allow-list")
    add("--explain", action="store_true", help="have a model add an explanation; without this, none is used")
    add("--save-digest", type=path, metavar="FILE", help="keep what was read, to send or to use as a baseline")
    peaks = parser.add_argument_group("peaks", "For a device that the files do not name, or that is not known.")
    add = peaks.add_argument
    add("--device", metavar="NAME", help="such as H100, A100 or MI300X")
    add("--peak-gb-s", type=float, metavar="N", help="the memory's bandwidth")
    add("--peak-tflops", type=float, metavar="N", help="the rate of arithmetic")
    add("--link-gb-s", type=float, metavar="N", help="all of one GPU's links to its peers, one way")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    terminal.subject = "analyze"
    before, after = _runs(args, terminal)
    if args.fail_on_regression and not before:
        raise InputError("--fail-on-regression needs two runs: use --diff or --baseline")
    if args.fail_on_regression and ANALYSTS[args.agent].gives not in (Report, Narration, Comparison):
        raise InputError(f"{args.agent} does not compare runs, so --fail-on-regression needs another --agent")
    inquiry = {name: getattr(args, name) for name in (*Options.model_fields, "question", "route", "explain")}
    inquiry |= {"files": [merged(after)] if after else [], "baseline": [merged(before)] if before else []}
    if args.save_digest:
        _save(inquiry["files"], args)
    told = answer(ANALYSTS[args.agent], inquiry)
    terminal.result(told.model_dump(mode="json"), *show_answer(told))
    if not args.fail_on_regression:
        return 0
    verdict = found.verdict if (found := _comparison(told)) else "undecided"
    return {"regressed": 1, "undecided": UndecidedError.exit_code}.get(verdict, 0)


def _runs(args: argparse.Namespace, terminal: Terminal) -> tuple[list[Digest], list[Digest]]:
    """Returns the earlier and the later run. Two files that each time a whole run are compared unasked."""
    if args.diff and not args.baseline and len(args.files) != 2:
        raise InputError("--diff takes two files or folders, the earlier first; for more, use --baseline")
    terminal.progress("reading")
    if args.baseline or len(args.files) != 2:
        return digests_of(args.baseline), digests_of(args.files)
    if not (args.diff or args.agent == "diff"):
        if not rivals(together := digests_of(args.files)):
            return [], together
        if len(together) == 2:
            return together[:1], together[1:]
    return digests_of(args.files[:1]), digests_of(args.files[1:])


def _save(digests: list[Digest], args: argparse.Namespace) -> None:
    place = args.save_digest
    if not digests:
        raise InputError("--save-digest needs a file to read")
    if place.exists() and any(given.exists() and place.samefile(given) for given in (*args.files, *args.baseline)):
        raise InputError(f"--save-digest would overwrite {place}, which is being read")
    with reported_as(f"cannot write {place}"):
        place.parent.mkdir(parents=True, exist_ok=True)
        write_whole(place.parent, {place.name: digests[0].model_dump_json(exclude_none=True) + "\n"})


def _comparison(told: Explained) -> Comparison | None:
    narration = told.narration if isinstance(told, Report) else told
    found = narration.comparison if isinstance(narration, Narration) else narration
    return found if isinstance(found, Comparison) else None
