"""Finds the loops in objdump's listing that a profile's samples fell in, and prints them briefly."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

MOST_LOOPS, MOST_LINES, LEAST_SHARE = 6, 120, 0.04
_FUNCTION = re.compile(r"[0-9a-f]+ <(.*)>:$")
_INSTRUCTION = re.compile(r" *([0-9a-f]+):\t(.*)")
_JUMP = re.compile(r"(?:j\w+|b|b\.\w+|cbn?z|tbn?z) .*?\b([0-9a-f]+) <")
_STACK = re.compile(r"\(%rsp\)|\[sp\b")
_VECTOR = re.compile(r"%[xyz]mm|\b[vq]\d+\b")


@dataclass(frozen=True, eq=False)
class Instruction:
    function: str
    address: int
    text: str
    hits: int
    """The samples that were taken here. A sample usually lands just after the instruction that was slow."""


def instructions_of(listing: str, hits: Mapping[int, int]) -> Iterator[Instruction]:
    function = ""
    for line in listing.splitlines():
        if found := _FUNCTION.match(line):
            function = found[1]
        elif found := _INSTRUCTION.match(line):
            address = int(found[1], 16)
            yield Instruction(function, address, " ".join(found[2].split()), hits.get(address, 0))


def hot_loops(code: list[Instruction], samples: int) -> list[str]:
    """Describes the loops with the most samples. The lines are shared out by that count, since each is paid for."""
    ranked = sorted(_bodies(code), key=_hits, reverse=True)[:MOST_LOOPS]
    hot = [body for body in ranked if _hits(body) > LEAST_SHARE * samples]
    return [_printed(body, samples, MOST_LINES * _hits(body) // sum(map(_hits, hot))) for body in hot]


def _bodies(code: list[Instruction]) -> list[list[Instruction]]:
    """Groups instructions by the innermost loop around them, which is the shortest jump back over them. Those in no
    loop are grouped by function."""
    place = {(instruction.function, instruction.address): k for k, instruction in enumerate(code)}
    loops = []
    for last, instruction in enumerate(code):
        jump = _JUMP.match(instruction.text)
        if jump and (first := place.get((instruction.function, int(jump[1], 16)), len(code))) <= last:
            loops.append(range(first, last + 1))
    owners: list[range | str] = [instruction.function for instruction in code]
    for loop in sorted(loops, key=len, reverse=True):
        owners[loop.start : loop.stop] = [loop] * len(loop)
    bodies: dict[range | str, list[Instruction]] = {}
    for owner, instruction in zip(owners, code, strict=True):
        bodies.setdefault(owner, []).append(instruction)
    return list(bodies.values())


def _hits(body: list[Instruction]) -> int:
    return sum(instruction.hits for instruction in body)


def _printed(body: list[Instruction], samples: int, most_lines: int) -> str:
    vector = sum(bool(_VECTOR.search(instruction.text)) for instruction in body)
    stack = sum(bool(_STACK.search(instruction.text)) for instruction in body)
    first = max(range(max(len(body) - most_lines, 0) + 1), key=lambda k: _hits(body[k : k + most_lines]))
    shown = body[first : first + most_lines]
    lines = [
        f"{_hits(body) / samples:.0%} in {body[0].function[:80]}, at {body[0].address:x}: {len(body)} instructions, "
        f"{vector} on vector registers, {stack} on the stack"
        + (f"; the hottest {len(shown)} follow" if len(shown) < len(body) else "")
    ]
    for instruction in shown:
        text = instruction.text.partition(" #")[0].replace("%", "")
        text = text[:100] if text.startswith(("call", "bl ")) else text.partition(" <")[0]
        lines.append(text + (f"  <- {instruction.hits / samples:.0%}" if instruction.hits * 50 > samples else ""))
    return "\n".join(lines)
