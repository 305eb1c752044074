"""Make a whole model faster: compile it, check and time it end to end, and export it."""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.problem import FREEZE_HELP
from agent_runtime.contracts.verdict import FROZEN_COMPILE
from agent_runtime.contracts.whole_model import Group, ModelPlan, ModelReceipt
from agent_runtime.errors import InputError
from agent_runtime.text import shortened
from agent_runtime.units import counted, show_time
from fusewright.cli.command import Command
from fusewright.cli.llm_options import add_suite_option
from fusewright.cli.options import display_name, path
from fusewright.cli.tables import hardware, mark, show_interval, table
from fusewright.local import require_runner
from fusewright.model.api import MAX_KERNELS, MIN_GAIN, check_options, optimize_model, plan_model
from fusewright.terminal import Narrator, Terminal, plain
from gpu_runner.problem.source import parse, read_source

SMALLEST_SHOWN, MOST_INPUTS = 0.01, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=path, metavar="MODEL.py", help="has get_model(), get_inputs() and perhaps run(); runs unsandboxed")
    add("--out", type=path, metavar="DIR", help="where to write (default: out/MODEL)")
    add("--plan", action="store_true", help="only say where the compiled model's time goes")
    add("--eval", action="store_true", help="put the model in eval mode")
    add("--freeze", action="store_true", help=FREEZE_HELP)
    add("--allow-model-code", action="store_true", help="use the kept kernels that language models won earlier")
    add("--compile", action="store_true", help="also time the whole model under torch.compile")
    add("--example-sizes", action="store_true", help="export only the graphs that the example inputs need")
    add("--min-gain", type=_share, default=MIN_GAIN, metavar="SHARE", help="what a kernel must be able to save (1%%)")
    add("--max-kernels", type=int, default=MAX_KERNELS, metavar="N", help=f"the most to make ({MAX_KERNELS})")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--url", help="a stack whose agents work on the hottest kernels (with --attempts: any that is up)")
    where("--local", action="store_true", help="with --attempts, make the kernels here even if a stack is up")
    who = parser.add_mutually_exclusive_group().add_argument
    who("--attempts", type=int, metavar="N", help="let language models write up to N kernels for each group")
    who("--airgap", action="store_true", help="use no language model, which is the default")
    add_suite_option(parser, "kernels that language models write")


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    shown, out = display_name(args.file.name), args.out or Path("out", args.file.stem)
    parse(read_source(args.file), shown)
    check_options(args.min_gain, args.max_kernels, None if args.plan else out)
    budget = _budget(args)
    require_runner()
    progress = functools.partial(terminal.log, "model")
    with tempfile.TemporaryDirectory(prefix="fusewright-") as scratch, _stdout_kept_clear(), _repeatable(args):
        with Narrator(progress) as narrator:
            narrator.begin(f"loading {shown}")
            from fusewright.model.model_file import load_model_file

            model, inputs, own_run = load_model_file(args.file, shown, scratch, args.eval)
        if args.plan:
            plan = plan_model(
                model,
                inputs,
                run=own_run,
                min_gain=args.min_gain,
                freeze=args.freeze,
                allow_model_code=args.allow_model_code,
                progress=progress,
            )
        else:
            _, receipt = optimize_model(
                model,
                inputs,
                run=own_run,
                out=out,
                fleet=False if args.local else args.url,
                budget=budget,
                min_gain=args.min_gain,
                max_kernels=args.max_kernels,
                against_compile=args.compile,
                freeze=args.freeze,
                allow_model_code=args.allow_model_code,
                other_sizes=not args.example_sizes,
                progress=progress,
                on_plan=lambda found: terminal.aside(*show_plan(found)),
            )
    if args.plan:
        terminal.result(plan.model_dump(mode="json"), *show_plan(plan), plain(f"{plan.model}: {plan.outlook}."))
    else:
        shown_receipt = list(show_model_receipt(receipt, out))
        if receipt.outcome == "inconclusive":
            shown_receipt.append(plain(f"To time it again on a quiet machine: {display_name(args.command_line)}"))
        terminal.result(receipt.model_dump(mode="json"), *shown_receipt)
    return 0


COMMAND = Command("optimize-model", __doc__, add_arguments, run)


def _budget(args: argparse.Namespace) -> SearchBudget | None:
    if args.attempts is None:
        if args.max_suite_usd:
            raise InputError("--max-suite-usd needs --attempts, without which no language model is used")
        return None
    if not 1 <= args.attempts <= 200:
        raise InputError(f"--attempts takes a number from 1 up to 200, not {args.attempts}")
    return SearchBudget(attempts=args.attempts, suite_usd=args.max_suite_usd)


def show_plan(plan: ModelPlan) -> Iterator[RenderableType]:
    def share(time_ms: float) -> str:
        return f"{time_ms / total_ms:.0%}"

    total_ms = plan.compiled_ms or plan.time_ms
    if plan.groups:
        rows = [
            (
                *(g.name, str(g.calls), _inputs(g), g.source),
                *(show_time(g.time_ms), share(g.time_ms), show_time(g.floor_ms), share(g.gain_ms)),
            )
            for g in plan.groups
        ]
        yield table(("kernel", "calls", "inputs", "source", "time", "share", "floor", "could save"), rows)
    yield from (_line(f"{entry.layer} runs in PyTorch: {entry.reason}") for entry in plan.left if not entry.time_ms)
    yield from (_line(f"Note: {note}") for note in plan.kept)
    if left := [entry for entry in plan.left if entry.time_ms >= SMALLEST_SHOWN * total_ms]:
        reasons = [(entry.layer, show_time(entry.time_ms), share(entry.time_ms), entry.reason) for entry in left]
        yield table(("left as it is", "own time", "share", "why"), reasons)


def show_model_receipt(receipt: ModelReceipt, out: Path) -> Iterator[RenderableType]:
    if receipt.swaps:
        rows = [
            (
                *(s.group.name, mark(s.decision == "kept", "kept", s.decision), _inputs(s.group)),
                *(str(s.alone or ""), str(s.end_to_end or ""), str(s.hits or "")),
            )
            for s in receipt.swaps
        ]
        yield table(("graph or kernel", "result", "inputs", "alone", "end to end", "calls"), rows)
    yield from (_line(f"{swap.group.name}: {swap.reason}") for swap in receipt.swaps if swap.reason)
    timing = receipt.timing
    if timing.contention:
        yield plain(f"No time is given for the whole model, since {timing.contention}.")
    else:
        yield from _times(receipt)
    if outputs := receipt.outputs:
        close = f"{counted(outputs.values, 'value')} within {outputs.allowance_used:.0%} of the allowance"
        checks = [close] if outputs.values else []
        if outputs.exact:
            checks.append(f"{outputs.exact:,} that must be equal are")
        yield plain(f"Outputs match: {', and '.join(checks)}.")
    yield from (_line(f"Note: {note}") for note in receipt.notes)
    style = "bold green" if receipt.outcome == "faster" else "bold yellow"
    yield Text(f"{receipt.outcome}: ", style) + _line(receipt.summary)
    yield plain(
        f"Wrote {out}, whose apply(model) {'has it run the compiled graphs' if timing.optimized else 'does nothing'}"
    )


def _times(receipt: ModelReceipt) -> Iterator[RenderableType]:
    timing, rows = receipt.timing, []
    if own := timing.compiled:
        name = FROZEN_COMPILE if receipt.freeze else "torch.compile"
        rows.append((name, show_interval(own.time_ms), str(own.speedup)))
    if own := timing.optimized:
        claim = str(own.speedup) if receipt.outcome == "faster" else "inconclusive"
        rows.append(("Fusewright", show_interval(own.time_ms), claim))
    yield table(("", "time", "speed-up"), [("original", show_interval(timing.original_ms), ""), *rows])
    where = hardware(receipt.plan.machine)
    yield plain(f"Medians with 99% intervals from {timing.rounds} paired rounds, measured on {where}.", "dim")


def _line(text: str) -> Text:
    return plain(shortened(text))


def _inputs(group: Group) -> str:
    more = len(group.inputs) - MOST_INPUTS
    return ", ".join(group.inputs[:MOST_INPUTS]) + (f" and {more} more" if more > 0 else "")


@contextlib.contextmanager
def _repeatable(args: argparse.Namespace) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"the command is `{display_name(args.command_line)}`")
        raise


@contextlib.contextmanager
def _stdout_kept_clear() -> Iterator[None]:
    """What the model's code prints goes to stderr, even from a C library."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _share(text: str) -> float:
    try:
        return float(text.strip().replace(",", ".").removesuffix("%")) / (100 if text.strip().endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share, such as 2% or 0.02") from None
