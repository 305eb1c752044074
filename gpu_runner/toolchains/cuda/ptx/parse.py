"""Parses the PTX that nvcc and NVRTC write into variables and functions."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

_NAME = r"[\w$%]+"
_VARIABLE = re.compile(
    rf"((?:\.\w+\s+)*?)\.(global|const|shared|local|param)\s+(?:\.align \d+\s+)?(?:\.v(\d)\s+)?\.([a-z]+\d+)\s+"
    rf"(?:\.(?:ptr|global|align \d+)\s+)*({_NAME})((?:\[\d*\])*)\s*(?:=\s*(.*))?",
    re.DOTALL,
)
_HEAD = re.compile(rf"\.(entry|func)\s*(?:\(([^)]*)\))?\s*({_NAME})\s*(?:\(([^)]*)\))?[^{{;]*([{{;])")
_STATEMENT = re.compile(rf"\s*([{{}}]|{_NAME}:(?!:)|[^;]*;)")


class UnsupportedError(Exception):
    """The PTX uses something that the emulator lacks, which the message names."""


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    kind: str
    size_bytes: int
    """This is 0 for dynamic shared memory."""
    initial: tuple[str, ...]


@dataclass(frozen=True)
class Function:
    is_entry: bool
    parameters: list[Variable]
    """The values that it returns, and then its arguments."""
    statements: list[str]
    """These include braces, labels, and `.line N` for a line of the kernel's own source."""


@dataclass(frozen=True)
class Module:
    variables: list[Variable]
    functions: dict[str, Function]

    @property
    def globals(self) -> list[Variable]:
        """The `__device__` and `__constant__` variables, which outlive a launch."""
        return [each for each in self.variables if each.space in ("global", "const")]

    def part_for(self, entry: str) -> "Module":
        """Returns the entry, with only the functions and variables that it uses."""
        used, pending = {entry}, [entry]
        while pending:
            names = set(re.findall(_NAME, " ".join(self.functions[pending.pop()].statements))) - used
            used |= names
            pending += [name for name in names if name in self.functions and not self.functions[name].is_entry]
        functions = {n: f for n, f in self.functions.items() if n == entry or (n in used and not f.is_entry)}
        return Module([each for each in self.variables if each.name in used], functions)


def parse(ptx: str) -> Module:
    text = re.sub(r"/\*.*?\*/", "", re.sub(r"//.*", "", _with_own_lines(ptx)), flags=re.DOTALL)
    text = re.sub(r"\.section[^{]*\{[^}]*\}|^\s*\.(?:version|target|address_size|file).*", "", text, flags=re.MULTILINE)
    outside, functions, at = "", {}, 0
    while head := _HEAD.search(text, at):
        outside, at = outside + text[at : head.start()] + ";", head.end()
        if head[5] == "{":
            statements, at = _body(text, at)
            parameters = [p for listed in (head[2], head[4]) for p in (listed or "").split(",") if p.strip()]
            functions[head[3]] = Function(head[1] == "entry", list(map(variable, parameters)), statements)
    declared = [part for part in (outside + text[at:]).split(";") if _VARIABLE.fullmatch(part.strip())]
    return Module(list(map(variable, declared)), functions)


def variable(text: str) -> Variable:
    if not (found := _VARIABLE.fullmatch(text.strip())):
        raise UnsupportedError(f"the declaration `{text.strip()[:60]}`")
    _, space, lanes, kind, name, extents, initial = found.groups()
    count = math.prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", extents)) * int(lanes or 1)
    return Variable(space, name, kind, count * bits(kind) // 8, tuple(re.findall(r"[^\s,{}]+", initial or "")))


def bits(kind: str) -> int:
    """Returns the width of a type such as `u32` or `f16x2`."""
    return math.prod(map(int, re.findall(r"\d+", kind))) if kind != "pred" else 1


def operands(text: str) -> Iterator[str]:
    return (part.strip() for part in re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", text) if part.strip())


def _with_own_lines(ptx: str) -> str:
    """Turns `.loc` into `.line`. A line of an inlined header counts as the kernel's line before it."""
    own = re.search(r'\.file\s+(\d+)\s+"[^"]*kernel\.cu"', ptx)

    def line(place: re.Match[str]) -> str:
        pairs = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+(\d+)", place[0])
        return next((f".line {number};" for file, number in pairs if own and file == own[1] and number != "0"), "")

    return re.sub(r"\.loc\s.*", line, ptx)


def _body(text: str, at: int) -> tuple[list[str], int]:
    statements, depth = list[str](), 1
    while found := _STATEMENT.match(text, at):
        at, statement = found.end(), " ".join(found[1].rstrip(";").split())
        depth += {"{": 1, "}": -1}.get(statement, 0)
        if not depth:
            return statements, at
        if statement:
            statements.append(statement)
    raise UnsupportedError("PTX that could not be read")
