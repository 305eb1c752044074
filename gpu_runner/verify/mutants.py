"""Puts small faults into a kernel's source: in the C or CUDA that it holds as text, and in its Triton functions."""

import ast
import random
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpu_runner.problem.source import parse

_SWAPS = {" + ": " - ", " - ": " + ", " * ": " + ", " / ": " * ", " += ": " = ", " -= ": " += ", " *= ": " = "}
_SWAPS |= {" /= ": " *= ", " < ": " <= ", " <= ": " < ", " > ": " < ", " >= ": " < ", " == ": " != ", " && ": " || "}
_OPPOSITES = {"max": "min", "min": "max", "sqrt": "fabs", "exp": "exp2", "log": "log2", "erf": "tanh", "tanh": "erf"}
_SITE = re.compile(
    r"""(?P<skipped>//[^\n]*|/\*.*?\*/|\#(?!pragma\ omp)[^\n]*|"[^"\n]*"|template\ <[^\n]*?>|__attribute__\(\(.*?\)\))
    |(?P<clause>\ reduction\([^)\n]*\))
    |(?P<operator>(?<=\S)\ (?:[-+*/<>=]=|[-+*/<>]|&&)\ (?=\S))
    |(?<![A-Za-z0-9])f?(?P<function>max|min|sqrt|exp|log|erf|tanh)(?=(?:imum|f|_ps|_pd)?\()
    |(?<![\w.])(?P<number>\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+|\d+(?![\w.]))""",
    re.VERBOSE | re.DOTALL,
)
_C_FUNCTION = re.compile(r"\)\s*\{.*;\s*\}", re.DOTALL)


class Mutation(NamedTuple):
    line: int
    change: str
    source: str


def mutations(source: str, count: int, seed: int) -> list[Mutation]:
    """Returns up to `count` random mutations, in the order of their lines."""
    sites = [site for start, stop in _kernel_code(source) for site in _sites(source, start, stop)]
    chosen = []
    for start, stop, new in sorted(random.Random(seed).sample(sites, min(count, len(sites)))):
        mutant = source[:start] + new + source[stop:]
        before, after = source[:start].rpartition("\n")[2].lstrip(), source[stop:].partition("\n")[0]
        change = f"{before[-40:]}[{source[start:stop].strip()} -> {new.strip()}]{after[:40]}"
        chosen.append(Mutation(source.count("\n", 0, start) + 1, change, mutant))
    return chosen


def _kernel_code(source: str) -> Iterator[tuple[int, int]]:
    """Yields the ranges of characters that hold kernel code."""
    starts = [0, *(found.end() for found in re.finditer("\n", source)), len(source)]
    for node in ast.walk(parse(source, "the kernel")):
        if isinstance(node, ast.FunctionDef) and any("jit" in ast.unparse(d) for d in node.decorator_list):
            first = node.body[1] if ast.get_docstring(node) and node.body[1:] else node.body[0]
            yield starts[first.lineno - 1], starts[node.end_lineno or node.lineno]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _C_FUNCTION.search(node.value):
            text = source[starts[node.lineno - 1] : starts[node.end_lineno or node.lineno]]
            if quotes := re.search(r"""(\"\"\"|'''|"|')(.*)\1""", text, re.DOTALL):
                yield starts[node.lineno - 1] + quotes.start(2), starts[node.lineno - 1] + quotes.end(2)


def _sites(source: str, start: int, stop: int) -> Iterator[tuple[int, int, str]]:
    for found in _SITE.finditer(source, start, stop):
        kind = found.lastgroup or "skipped"
        old = found[kind]
        match kind:
            case "clause":
                yield *found.span(kind), ""
            case "operator":
                yield *found.span(kind), _SWAPS[old]
            case "function":
                yield *found.span(kind), _OPPOSITES[old]
            case "number":
                yield *found.span(kind), str(int(old) + 1) if old.isdigit() else repr(float(old) * 1.25 or 1.0)
