"""Reads the symbols of objects and libraries. A kernel's host stub and its PTX entry are matched by their C++ names."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_runner.toolchains.cuda.extension.declarations import outermost

_INTERNAL = re.compile(r"\(anonymous namespace\)::|_INTERNAL_\w+::")
"""The two compilers differ in how they name what is private to a file."""


class Signature(NamedTuple):
    name: str
    """This has its namespaces and template arguments."""
    parameters: str | None
    """This is None for a variable, and for an `extern "C"` function."""

    @staticmethod
    def of(demangled: str) -> "Signature":
        text = _INTERNAL.sub("", demangled)
        found = re.fullmatch(r"(?:.* )?([\w:]+(?:<\s*>)?)(?:\((\s*)\))?", outermost(text))
        if not found:
            return Signature(text, None)
        parameters = None if found[2] is None else text[found.start(2) : found.end(2)]
        return Signature(text[found.start(1) : found.end(1)], parameters)

    @property
    def bare_name(self) -> str:
        return self.name.partition("<")[0].rpartition("::")[2]


class Symbol(NamedTuple):
    offset: int
    kind: str
    name: str


def defined_in(path: Path) -> list[Symbol]:
    """Returns the symbols by address, with their names demangled."""
    lines = _output(["nm", "--defined-only", "--demangle", "--numeric-sort", str(path)])
    return [Symbol(int(offset, 16), kind, name) for offset, kind, name in (line.split(" ", 2) for line in lines)]


def undefined_in(paths: Sequence[Path]) -> list[str]:
    lines = _output(["nm", "--undefined-only", *map(str, paths)])
    return sorted({line.split()[1] for line in lines if line.lstrip().startswith("U ")})


def demangled(names: Sequence[str]) -> list[str]:
    return _output(["c++filt", *names]) if names else []


def _output(command: list[str]) -> list[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
