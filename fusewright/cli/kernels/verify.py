"""Judge anyone's kernel against a problem."""

import argparse
import os
from pathlib import Path
from typing import Any

from agent_runtime.contracts.problem import Problem, sha256
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.contracts.verdict import Earlier
from agent_runtime.errors import UndecidedError
from fusewright.cli.options import PROBLEM_HELP, add_problem_options, display_name, path, read_problem, seconds
from fusewright.cli.tables import show_review, show_strength
from fusewright.local import start_runner
from fusewright.terminal import Terminal, plain
from fusewright.verification import keep_reproducer, prepared_for, read_earlier, review
from gpu_runner.problem.imports.naming import is_named
from gpu_runner.problem.source import read_source

MUTANTS, MOST_MUTANTS = 20, 1000


def add_check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-timing", action="store_true", help="leave out the timing gate")
    add("--seed", type=_seed, metavar="N", help="repeat an earlier verdict's inputs")
    add("--allow-op", action="append", default=[], metavar="OP", help="let PyTorch run this operator; repeatable")
    add("--receipt", type=path, metavar="FILE", help="allow the operators that this receipt lists, and take its sizes")
    add("--against", type=path, metavar="FILE", help="as --receipt, and reject a kernel that has become slower")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", type=path, metavar="PROBLEM.py", help=PROBLEM_HELP)
    add("kernel", type=path, metavar="KERNEL.py", help="a file with ModelNew")
    add_check_options(parser)
    about_test = "your own test, run last and unconfined; $FUSEWRIGHT_KERNEL names the kernel"
    add("--test", type=_command, metavar="COMMAND", help=about_test)
    add("--test-timeout", type=seconds, default=600.0, metavar="S", help="the limit on --test (default 600)")
    about_strength = "put small faults into an accepted kernel, and report how many the gates find"
    add("--strength", action="store_true", help=about_strength)
    add("--mutants", type=_mutants, metavar="N", help=f"how many, which implies --strength (default {MUTANTS})")
    add_problem_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    problem, request = read_request(args)
    with start_runner(terminal.progress) as runner:
        from gpu_runner.verify.gates.anchor import Anchor

        named = args.problem if is_named(args.problem) else args.problem.absolute()
        files = {"FUSEWRIGHT_KERNEL": str(args.kernel.absolute()), "FUSEWRIGHT_PROBLEM": str(named)}
        anchors = [Anchor(args.test, os.environ | files, args.test_timeout)] if args.test else []
        job = request.job(prepared_for(runner, problem, request.source))
        done = review(runner, request.model_copy(update={"problem": job.prepared}), anchors)
        strength = None
        if done.verdict.accepted and (args.strength or args.mutants):
            strength = runner.strength(job.model_copy(update={"seed": done.verdict.seed}), args.mutants or MUTANTS)
    timing = done.verdict.timing
    again = display_name(args.command_line) if timing and timing.is_inconclusive else None
    document: dict[str, Any] = done.verdict.model_dump(mode="json") | {
        "finding": done.finding,
        "diagnosis": done.diagnosis,
        "reproducer": (script := _reproducer(done, terminal)) and str(script),
        "time_again": again,
        "strength": strength and strength.model_dump(mode="json"),
    }
    shown = [*show_review(done), *(show_strength(strength) if strength else ())]
    if again:
        shown.append(plain(f"To time it again on a quiet machine: {again}"))
    terminal.result(document, *shown, *([plain(f"To see it again: python {script}", "dim")] if script else []))
    return 0 if done.verdict.accepted else UndecidedError.exit_code if done.verdict.undecided else 1


def read_request(args: argparse.Namespace) -> tuple[Problem, VerifyRequest]:
    problem, source = read_problem(args.problem, args), read_source(args.kernel)
    allowed = [op.strip() for given in args.allow_op for op in given.split(",") if op.strip()]
    against = read_earlier(args.against) if args.against else None
    for earlier in filter(None, (against, read_earlier(args.receipt) if args.receipt else None)):
        problem = _as_before(problem, earlier)
        is_the_reference = earlier.outcome == "unchanged" and earlier.kernel_sha256 == sha256(source)
        allowed += ["*"] if is_the_reference else [left.op for left in earlier.left_to_pytorch]
    return problem, VerifyRequest(
        problem=problem,
        source=source,
        filename=display_name(args.kernel.name),
        timing=not args.no_timing,
        seed=args.seed,
        allow_ops=tuple(allowed),
        against=against,
    )


def _as_before(problem: Problem, earlier: Earlier) -> Problem:
    sizes = problem.overrides if problem.fit_bytes else earlier.sizes | problem.overrides
    modes = {mode: getattr(problem, mode) or getattr(earlier, mode) for mode in ("eval", "tf32", "freeze", "backward")}
    absent = earlier.machine.emulates
    place = {"target": problem.target or absent.target, "dsl": problem.dsl or earlier.dsl} if absent else {}
    return problem.model_copy(update={"overrides": sizes, **modes, **place})


def _reproducer(done: Review, terminal: Terminal) -> Path | None:
    """Saves the script that repeats a rejection. A failure of the user's own test needs none."""
    failure = done.verdict.failure
    if not (done.reproducer and failure) or failure.gate == "anchor":
        return None
    try:
        return keep_reproducer(done.reproducer, f"{done.verdict.kernel_sha256[:12]}-{done.verdict.seed}")
    except OSError as error:
        terminal.log("verifier", f"the script that repeats this could not be saved ({error}); set FUSEWRIGHT_HOME")
        return None


def _command(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the command is empty")
    return text


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2^31")
    return int(text)


def _mutants(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= MOST_MUTANTS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MOST_MUTANTS}")
    return int(text)
