"""Parses the text of Triton IR (TTIR) into operations, since Triton's Python bindings do not give their attributes."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from agent_runtime.errors import UndecidedError

_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_BINDING = re.compile(r"(%[\w$.-]+) = ")
Place = tuple[int, int]
"""A line and a column in the kernel's source."""


@dataclass
class Block:
    label: str = ""
    arguments: list[int] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)

    @property
    def yielded(self) -> list[int]:
        """The values that it passes on. The text leaves out a yield of nothing."""
        return next((op.operands for op in self.operations[-1:] if op.name in ("scf.yield", "scf.condition")), [])


@dataclass
class Operation:
    """Values are numbered, because the text uses a name again in another region."""

    name: str
    text: str
    """All that follows the name, with the types that follow its regions."""
    place: Place
    operands: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    regions: list[list[Block]] = field(default_factory=list)

    def shape(self, position: int = -1) -> tuple[int, ...]:
        """Returns the shape of one of the tensor types in the text. The last is usually the result's."""
        shapes = re.findall(r"tensor(?:desc)?<((?:\d+x)+)", self.text)
        return tuple(map(int, shapes[position].split("x")[:-1])) if shapes else ()

    def attribute(self, name: str) -> list[int]:
        found = re.search(rf"\b{name} = (?:array<i32: )?([\d, ]*\d)", self.text)
        assert found, f"{self.name} has no {name}"
        return [int(number) for number in found[1].split(",")]

    @property
    def element_bytes(self) -> int:
        """The size of what the first pointer or descriptor in the text refers to."""
        found = re.search(r"!tt\.(?:ptr|tensordesc)<(?:tensor<)?(?:\d+x)*(?:(!tt\.ptr)|[a-z]+(\d+))", self.text)
        assert found, f"{self.name} has no pointer"
        return 8 if found[1] else -(-int(found[2]) // 8)

    def jumps(self) -> list[tuple[str, list[int]]]:
        """Returns the blocks that a branch may go to, each with the values that it passes."""
        given = iter(self.operands[1:] if self.name == "cf.cond_br" else self.operands)
        targets = re.findall(r"(\^\w+)(?:\(([^:]*):)?", self.text)
        return [(label, list(itertools.islice(given, passed.count("%")))) for label, passed in targets]


def nested(operation: Operation) -> Iterator[Operation]:
    """Yields every operation in the regions of this one, at any depth."""
    for block in itertools.chain.from_iterable(operation.regions):
        for inner in block.operations:
            yield inner
            yield from nested(inner)


def parse(ttir: str) -> Operation:
    """Returns the kernel's function."""
    (module,) = _Parser(ttir).operations
    return next(op for op in module.regions[0][0].operations if op.text.startswith(" public"))


class _Parser:
    def __init__(self, ttir: str) -> None:
        self._locations = dict(re.findall(r"^(#loc\d*) = (.*)", ttir, re.MULTILINE))
        self._values: dict[str, int] = {}
        self._serials = itertools.count()
        self.operations: list[Operation] = []
        self._open: list[Operation] = []
        for line in map(str.strip, ttir.splitlines()):
            if line.startswith("}"):
                self._close(line)
            elif line.startswith("^"):
                self._label(line)
            elif line and not line.startswith(("#", "//")):
                self._operation(line)

    def _define(self, name: str) -> int:
        self._values[name] = next(self._serials)
        return self._values[name]

    def _close(self, line: str) -> None:
        self._open[-1].text += _STRING.sub("", line.partition(" loc(")[0])
        if line.endswith("{"):
            self._open[-1].regions.append([Block()])
        else:
            self._open.pop()

    def _label(self, line: str) -> None:
        region, names = self._open[-1].regions[-1], _VALUE.findall(_STRING.sub("", line))
        if not region[-1].operations:  # The label is that of the region's first block.
            region.pop()
        region.append(Block(re.split(r"[(:]", line)[0], [self._define(name) for name in names]))

    def _operation(self, line: str) -> None:
        if not (found := _OPERATION.fullmatch(line)):
            raise UndecidedError(f"this line of Triton IR is not understood: {line}")
        results, name, rest = found.groups()
        text = _STRING.sub("", rest)
        operation = Operation(name, text, self._place(rest))
        # A function's parameters, and a loop's counter and carried values, are named in its first line.
        bound = _VALUE.findall(text) if name == "tt.func" else _BINDING.findall(text)
        try:
            operation.operands = [self._values[used] for used in _VALUE.findall(text) if used not in bound]
        except KeyError as error:
            raise UndecidedError(f"the Triton IR uses {error} before it defines it") from None
        for result in results.split(", ") if results else ():
            stem, _, count = result.partition(":")
            names = [f"{stem}#{k}" for k in range(int(count))] if count else [stem]
            operation.results += map(self._define, names)
        (self._open[-1].regions[-1][-1].operations if self._open else self.operations).append(operation)
        if line.endswith("{"):
            operation.regions.append([Block(arguments=[self._define(argument) for argument in bound])])
            self._open.append(operation)

    def _place(self, text: str) -> Place:
        """Follows a location's aliases to the innermost source line, which is the one that the PTX names."""
        while found := re.search(r'(#loc\d*)|":(\d+):(\d+)', text):
            if not found[1]:
                return int(found[2]), int(found[3])
            text = self._locations[found[1]]
        return 0, 0
