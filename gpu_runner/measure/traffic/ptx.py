"""Reads from a kernel's PTX how wide its loads are, and whether it uses tensor cores."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from gpu_runner.measure.traffic.ir import Place

TMA = 1 << 10
"""This stands for the width of a bulk copy, which moves a whole tile, and so sorts after every other."""
_INLINE = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_LINES = re.compile(
    r"\.loc\s+\d+\s+(?P<line>\d+)\s+(?P<column>\d+)"
    r"|\bld\.(?:volatile\.)?global\S*?(?:\.v(?P<lanes>\d))?\.[bsuf](?P<bits>\d+)\s"
    r"|\bcp\.async\.c[ag]\.shared\.global[^,]*,[^,]*,\s*(?P<copied>\w+)"
)


def load_widths(ptx: str, loads: Mapping[tuple[Place, bool], int]) -> dict[int, int]:
    """Returns the bytes that are requested at each width, which is in bytes a thread. The PTX says which place in the
    source each instruction comes from, and `loads` how much each place requests."""
    found: dict[Place, Counter[int]] = defaultdict(Counter)
    place = 0, 0
    # LLVM gives each line of inline assembly a place of its own, counting on from the true one.
    ptx = _INLINE.sub(lambda assembly: assembly[0].replace(".loc", ""), ptx)
    for match in _LINES.finditer(ptx):
        if match["line"]:
            place = int(match["line"]), int(match["column"])
        else:
            width = int(match["copied"], 0) if match["copied"] else int(match["lanes"] or 1) * int(match["bits"]) // 8
            found[place][width] += width
    widths: Counter[int] = Counter()
    for (place, is_tiled), requested in loads.items():
        if is_tiled:
            widths[TMA] += requested
        elif place in found:
            widths[found[place].most_common(1)[0][0]] += requested
    return dict(widths)


def tensor_cores(ptx: str) -> str | None:
    """Returns the instruction that multiplies tiles, if there is one."""
    found = re.search(r"\b(tcgen05)\.mma\.|\b(wgmma)\.mma_async\.|\b(mma)\.sync\.", ptx)
    return found[found.lastindex or 0] if found else None
