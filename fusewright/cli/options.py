"""The options that say how a problem is read."""

import argparse
import contextlib
import functools
import math
import os
import sys
from pathlib import Path

from agent_runtime.contracts.problem import BACKWARD_HELP, FREEZE_HELP, FROM_HELP, GivenKernel, Problem
from agent_runtime.errors import InputError
from agent_runtime.text import one_line
from agent_runtime.units import parse_bytes
from fusewright.own_code import read_own_code, with_kernel
from gpu_runner.problem.hints import read_hints
from gpu_runner.problem.imports.naming import is_named
from gpu_runner.problem.source import read_source

PROBLEM_HELP = "a file with Model and get_inputs(); or pkg.module:name or file.py:name, for a function or a module"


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
    inputs = "for MODULE:NAME, example arguments such as 'torch.randn(8, 4), eps=1e-5', or a MODULE:NAME to call"
    add("--inputs", metavar="ARGS", help=inputs)
    add("--init", metavar="ARGS", help="for a class, its constructor's arguments, given as --inputs are")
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
    """Reads a problem with the files that it and the user's kernel import, and at once refuses what can be refused
    without importing torch."""
    sizes = dict(map(_assignment, args.set))
    found, search = read_own_code(file, getattr(args, "inputs", None), getattr(args, "init", None), sizes)
    filename = display_name(file.name)
    read_hints(found.source, filename)
    for warning in found.warnings:
        _warn_once(warning)
    imported = {"files": dict(sorted(found.files.items())), "searched": found.searched}
    problem = problem_with(found.source, filename, args).model_copy(update=imported)
    kernel = getattr(args, "start_from", None) or getattr(args, "kernel", None)
    return with_kernel(problem, search, kernel) if kernel else problem


def naming_words(file: Path, args: argparse.Namespace) -> tuple[str, ...]:
    """Returns the words that name the problem on a command line, unless it is simply a file."""
    words = [f"--{name}={value}" for name in ("inputs", "init") if (value := getattr(args, name, None)) is not None]
    if words:  # They may use the names that --set gives.
        words += [f"--set={assignment}" for assignment in args.set]
    return tuple(map(display_name, [str(file), *words])) if words or is_named(file) else ()


@functools.cache
def _warn_once(text: str) -> None:
    print(f"warning: {one_line(text)}", file=sys.stderr)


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
