"""Judge anyone's kernel against a problem."""

import argparse

from agent_runtime.agents.verifier import VERIFIER
from agent_runtime.contracts.envelope import new_id
from agent_runtime.contracts.steps import Review, VerifyRequest
from agent_runtime.tools import runner_tools
from fusewright.commands.options import add_problem_options, display_name, path, read_problem
from fusewright.local import start_runner
from fusewright.tables import show_review
from fusewright.terminal import Terminal
from gpu_runner.source import read_source
from orchestrator.in_process import ask
from orchestrator.workflow import Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=path, metavar="PROBLEM.py", help="a file with Model and get_inputs()")
    parser.add_argument("kernel", type=path, metavar="KERNEL.py", help="a file with ModelNew")
    parser.add_argument("--no-timing", action="store_true", help="check the values only")
    parser.add_argument("--seed", type=_seed, metavar="N", help="repeat an earlier verdict's inputs")
    add_problem_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    request = VerifyRequest(
        problem=read_problem(args.problem, args),
        source=read_source(args.kernel),
        filename=display_name(args.kernel.name),
        timing=not args.no_timing,
        seed=args.seed,
    )
    with start_runner(terminal.progress) as runner:
        review = Review.model_validate(
            ask(Step(new_id(), VERIFIER.name, VERIFIER.accepts, request), runner_tools(runner))
        )
    document = review.verdict.model_dump(mode="json") | {"finding": review.finding, "diagnosis": review.diagnosis}
    terminal.result(document, *show_review(review))
    return 0 if review.verdict.accepted else 1


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number below 2^31")
    return int(text)
