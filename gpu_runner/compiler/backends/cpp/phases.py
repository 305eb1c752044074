"""Prints a pointwise nest whose rows are several times as long as those that it reads, as a strided pool's gradient is.

Vectors along such a row would gather every load. Instead the row is taken as *phases*, each of every second, third or
fourth element. A phase reads contiguous memory, and the stores interleave the phases.
"""

from dataclasses import replace
from typing import NamedTuple

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.ir.expr import only_where, rewrite
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Mod, Var, ceil_div, of
from gpu_runner.compiler.ir.nest import Nest, Store

PHASES = (2, 3, 4)
FEWEST_LANES = 4


class Phased(NamedTuple):
    nest: Nest
    """It has each of the original stores `period` times in a row, once for each phase."""
    period: int
    column: Var
    room: Index | None
    """How many elements are left in the row, if its last phases may be short."""


def phased(nest: Nest) -> Phased | None:
    """Returns None unless phases make every load linear, and some contiguous."""
    last = _with_stride(nest, ONE) if (nest.is_plain and nest.is_pointwise) or _overwrites_rows(nest) else None
    if last is None:
        return None
    if (count := last.extent.constant) in PHASES and (column := _with_stride(nest, last.extent)):
        found = _unrolled(nest, last, column, [of(phase) for phase in range(count)], None)
    elif count := _divisor(nest, last):
        column = Var(last.name, ceil_div(last.extent, count))
        room = None if last.extent % count == ZERO else last.extent - of(column) * count
        found = _unrolled(nest, last, column, [of(column) * count + phase for phase in range(count)], room)
    else:
        return None
    if found.room and nest.scatters:
        return None
    steps = {node.indices[0].stride(column) for node in found.nest.nodes if node.op == "load"}
    return found if ONE in steps and None not in steps and column.extent.example >= FEWEST_LANES else None


def _overwrites_rows(nest: Nest) -> bool:
    """Whether it is a scatter such as a cache's update, which may store interleaved rotary pairs."""
    is_simple = not (nest.template or nest.scan or nest.ranks) and len(nest.inner_loops) == 1
    return is_simple and all(store.over and not store.adds for store in nest.stores)


def _with_stride(nest: Nest, stride: Index) -> Var | None:
    return next((var for var in nest.outer if all(store.offset.stride(var) == stride for store in nest.stores)), None)


def _divisor(nest: Nest, var: Var) -> int | None:
    """Returns the small number by which the loads' offsets divide the variable, if there is just one."""
    atoms = (atom for node in nest.nodes if node.op == "load" for atom in node.indices[0].atoms())
    divisors = {atom.den.constant for atom in atoms if isinstance(atom, Div | Mod) and var in atom.num.vars}
    return divisors.pop() if len(divisors) == 1 and divisors <= {*PHASES} else None


def _unrolled(nest: Nest, var: Var, column: Var, phases: list[Index], room: Index | None) -> Phased:
    stores = []
    for store in nest.stores:
        for number, phase in enumerate(phases):
            (value,) = rewrite([store.value], {var: phase})
            value = only_where([room - 1 - number], value) if room and number else value
            stores.append(replace(store, offset=store.offset.substitute({var: phase}), value=value))
    outer = (*(other for other in nest.outer if other not in (var, column)), column)
    return Phased(replace(nest, outer=outer, stores=tuple(stores)), len(phases), column, room)


class CppPhases(CppNest):
    """It prints only a body, which `CppPieces` puts in a function."""

    headers = ("interleave.h",)

    def __init__(self, phases: Phased, schedule: Schedule) -> None:
        super().__init__(phases.nest, schedule.model_copy(update={"width": 1}))
        self.column, self.transposition = phases.column, None
        self.tile = self._tile()
        self._phases, self._waiting = phases, list[tuple[Store, str]]()

    def _store(self, store: Store, value: str) -> None:
        self._waiting.append((store, value))
        if len(self._waiting) == self._phases.period:
            first, values = self._waiting[0][0], ", ".join(value for _, value in self._waiting)
            room = f", {self.index(self._phases.room)}" if self._phases.room else ""
            self.line(f"interleave({self.address(first.buffer.name, first.offset)}, {{{values}}}, lanes{room});")
            self._waiting.clear()
