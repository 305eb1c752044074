"""The options that say how a problem is read."""

import argparse
import contextlib
import math
import os
from pathlib import Path

from agent_runtime.contracts.problem import BACKWARD_HELP, FREEZE_HELP, FROM_HELP, GivenKernel, Problem
from agent_runtime.errors import InputError
from agent_runtime.units import parse_bytes
from gpu_runner.problem.hints import read_hints
from gpu_runner.problem.source import read_source


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:  # No such user, so the tilde is part of the name.
        return Path(text)


def add_problem_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    dsls = "cpp, triton, cuda, tilelang, triton-ascend or ascendc; by default the target's, or the best device's"
    add("--dsl", metavar="D", help=dsls)
    targets = (
        "sm_80, sm_86, sm_89, sm_90, sm_100, sm_120, gfx942 and ascend910b, or a product such as H100, B200 or "
        "RTX5090, are emulated if absent; cuda, avx2 and the like must be present"
    )
    add("--target", metavar="T", help=targets)
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="override a module-level size; repeatable")
    add("--fit", metavar="SIZE", help="shrink the problem's sizes until its tensors fit, such as 64MB")
    add("--eval", action="store_true", help="put the model in eval mode")
    add("--tf32", action="store_true", help="let float32 products use TF32, in the kernel and the baselines alike")
    add("--freeze", action="store_true", help=FREEZE_HELP)
    add("--backward", action="store_true", help=BACKWARD_HELP)
    add("--max-autotune", action="store_true", help="also time Inductor with freezing and max-autotune")
    add("--timeout", type=seconds, default=60.0, metavar="S", help="the limit on one call of your code (default 60)")


def add_from_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="start_from", type=path, metavar="KERNEL.py", help=FROM_HELP)


def read_given(args: argparse.Namespace) -> GivenKernel | None:
    """Reads the kernel that --from names, for a command that has that option."""
    file = getattr(args, "start_from", None)
    return GivenKernel.of(read_source(file), display_name(file.name)) if file else None


def read_problem(file: Path, args: argparse.Namespace) -> Problem:
    """Reads a problem file, and at once refuses what can be refused without importing torch."""
    source, filename = read_source(file), display_name(file.name)
    read_hints(source, filename)
    return problem_with(source, filename, args)


def problem_with(source: str, filename: str, args: argparse.Namespace) -> Problem:
    return Problem(
        source=source,
        filename=filename,
        overrides=dict(map(_assignment, args.set)),
        fit_bytes=None if args.fit is None else parse_bytes(args.fit),
        eval=args.eval,
        tf32=args.tf32,
        freeze=args.freeze,
        backward=args.backward,
        dsl=args.dsl,
        target=args.target,
        timeout_s=args.timeout,
        max_autotune=args.max_autotune,
        start_from=read_given(args),
    )


def display_name(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip().isidentifier() and value.strip()):
        raise InputError(f"--set takes NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(text.removesuffix("s"))) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")
