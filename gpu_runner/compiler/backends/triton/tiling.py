"""Chooses the shape of the tile that one Triton program works on."""

from dataclasses import dataclass, replace

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var
from gpu_runner.compiler.ir.nest import Nest, size

ENOUGH_PROGRAMS = 256
"""This gives each multiprocessor of a large GPU about two programs."""
MOST_WARPS = 16
"""AMD's warps have 64 threads, and a block 1,024."""
WIDE = 8192
"""The block that is tried for very long rows."""
COALESCED_ROWS = 32
"""This many neighbouring float32 rows fill a 128-byte memory transaction."""


@dataclass(frozen=True)
class Tiling:
    outer: tuple[Var, ...]
    rows: int
    columns: dict[tuple[Var, ...], int]
    """The block size for each set of inner variables."""
    spread: Var | None
    """A pointwise nest's last variable: its blocks go to different programs, not round a loop."""
    warps: int

    def is_persistent(self, over: tuple[Var, ...]) -> bool:
        """Returns whether one block holds the whole row, which then stays in registers between loops."""
        length = size(over).fixed
        return length is not None and length <= self.columns[over]


def tile(nest: Nest, schedule: Schedule) -> Tiling:
    if nest.block_rows:
        return _tile_for_column_sums(nest, schedule)
    turned = _transposed_along(nest) if nest.is_pointwise else None
    spread = nest.outer[-1] if nest.is_pointwise and nest.outer and (turned or _is_dense(nest)) else None
    outer = tuple(sorted(nest.outer[:-1], key=lambda var: var == turned)) if spread else nest.outer
    row_count = size(outer).example
    columns: dict[tuple[Var, ...], int] = {}
    least_rows = 1
    if spread:
        least_rows = COALESCED_ROWS if turned else 1
        columns[spread,] = _snug(spread.extent, max(schedule.tile // least_rows, least_rows))
    else:
        if nest.column:
            least_rows = min(
                COALESCED_ROWS if row_count >= COALESCED_ROWS * ENOUGH_PROGRAMS else 8, next_power_of_2(row_count)
            )
        for over in (p.over for p in nest.inner_loops if p.over):
            length = size(over)
            fits = length.fixed and next_power_of_2(length.fixed) * least_rows <= schedule.resident
            fits = fits or any(e.attr == "top" and e.over == over for e in nest.nodes if e.op == "reduce")
            columns[over] = (
                next_power_of_2(length.example) if fits else _snug(length, max(schedule.tile // least_rows, 2))
            )
    widest = max(columns.values(), default=1)
    rows = min(max(schedule.tile // widest, least_rows), next_power_of_2(row_count))
    blocks = -(-spread.extent.example // widest) if spread else 1
    while rows > least_rows and row_count // rows * blocks < ENOUGH_PROGRAMS:
        rows //= 2
    most_warps = 32 if rows * widest > 8192 and not schedule.autotune else MOST_WARPS
    warps = min(max(rows * widest // (32 * 4 * schedule.width), 1), most_warps)
    return Tiling(outer, rows, columns, spread, next_power_of_2(warps))


def _tile_for_column_sums(nest: Nest, schedule: Schedule) -> Tiling:
    """A program takes one block of rows. If it reduces along them and they can be persistent, it takes a few at a time
    and keeps the sums in registers. Otherwise its tile is as tall as the block."""
    overs = [loop.over for loop in nest.inner_loops if loop.over]
    lengths = [size(over).fixed for over in overs]
    # The sums take as many registers again as the row.
    if len(overs) > 1 and all(length and 2 * next_power_of_2(length) <= schedule.resident for length in lengths):
        columns = {over: next_power_of_2(size(over).example) for over in overs}
        rows = min(max(schedule.tile // max(columns.values()), 1), nest.block_rows)
    else:
        rows = nest.block_rows
        columns = {over: _snug(size(over), max(schedule.tile // rows, COALESCED_ROWS)) for over in overs}
    spread = nest.inner[0] if len(overs) == len(nest.inner) == 1 else None
    warps = min(max(rows * max(columns.values()) // (32 * 4 * schedule.width), 1), MOST_WARPS)
    return Tiling(nest.outer, rows, columns, spread, next_power_of_2(warps))


def alternatives(nest: Nest, first: Tiling) -> list[Tiling]:
    """Lists tiles to autotune over: `first`, one with more warps or wider blocks, and a smaller one."""
    rows, spread = first.rows, first.spread
    found = [first]
    if nest.block_rows:
        return found + [replace(first, warps=n) for n in (2 * first.warps, first.warps // 2) if 1 <= n <= MOST_WARPS]
    if rows == 1 and not spread and [size(over).example > 4 * WIDE for over in first.columns] == [True]:
        # Fewer rows are then in flight at once, so a row's second read is likelier to find it in the L2.
        found.append(replace(first, columns=dict.fromkeys(first.columns, WIDE), warps=MOST_WARPS))
    elif rows * max(first.columns.values(), default=1) > 128 * first.warps and first.warps < MOST_WARPS:
        found.append(replace(first, warps=2 * first.warps))
    if spread and first.columns[spread,] >= 256:
        found.append(replace(first, columns={(spread,): first.columns[spread,] // 2}, warps=max(first.warps // 2, 1)))
    elif rows > (COALESCED_ROWS if nest.column and not (spread and _is_dense(nest)) else 1):
        found.append(replace(first, rows=rows // 2, warps=max(first.warps // 2, 1)))
    elif first.warps > 1:
        found.append(replace(first, warps=first.warps // 2))
    return found


def _is_dense(nest: Nest) -> bool:
    """Returns whether every access is contiguous or broadcast along the last variable. If not, Triton may lay a 2-D
    tile's threads across rows, so the tile is made flat."""
    return all(offset.stride(nest.outer[-1]) in (ZERO, ONE) for offset in nest.inner_loops[0].offsets)


def _transposed_along(nest: Nest) -> Var | None:
    """Returns the variable along which a transposed operand is contiguous. A tile that is wide along both that and the
    last variable lets the load and the store each be coalesced."""
    for offset in nest.inner_loops[0].offsets if nest.outer else ():
        last, step = nest.outer[-1], offset.stride(nest.outer[-1])
        if step and not step.vars and min(step.example, last.extent.example) >= COALESCED_ROWS:
            along = (v for v in nest.outer[:-1] if offset.stride(v) == ONE and v.extent.example >= COALESCED_ROWS)
            if found := next(along, None):
                return found
    return None


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def ranked_width(count: Index) -> int:
    """Returns how many keys a top-k keeps. Older Tritons cannot keep just one."""
    return next_power_of_2(max(count.example, 2))


def _snug(length: Index, most: int) -> int:
    """Returns the largest block up to `most` whose masked tail wastes little."""
    if (fixed := length.fixed) is None:
        return next_power_of_2(min(max(length.example, 128), most))
    block = next_power_of_2(min(fixed, most))
    while block > 32 and -fixed % block > fixed / 6:
        block //= 2
    return block
