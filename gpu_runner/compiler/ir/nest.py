"""The loop half of the IR. A nest is parallel over its rows, and runs one or more inner loops over each row."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.ir.expr import COSTLY, KINDS, Buffer, Expr, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Lookup, Sym, Var, ceil_div, print_index, product
from gpu_runner.compiler.ir.templates import Template, View


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    offset: Index
    value: Expr
    over: Buffer | None = None
    """An update has this: what the memory holds beforehand. `buffer` is the same memory, under the same name."""
    adds: bool = False
    """Without `over`, it adds up a block of the nest's rows, starting from zero."""
    keeps_max: bool = False

    @property
    def sums_columns(self) -> bool:
        return self.adds and not self.over

    @property
    def values(self) -> list[Expr]:
        """The value, and the positions that the offset takes from data."""
        return [self.value, *(atom.value for atom in self.offset.atoms() if isinstance(atom, Lookup))]


@dataclass(frozen=True)
class InnerLoop:
    """One loop over a row. It either accumulates reductions or stores results."""

    over: tuple[Var, ...]
    reductions: tuple[Expr, ...] = ()
    stores: tuple[Store, ...] = ()

    @property
    def values(self) -> list[Expr]:
        return [term for r in self.reductions for term in terms_of(r)] + [v for s in self.stores for v in s.values]

    @cached_property
    def body(self) -> list[Expr]:
        """The expressions that the loop computes, down to the results of earlier loops."""
        return walk(self.values, lambda e: e.op != "reduce")

    @property
    def length(self) -> Index:
        return size(self.over)

    @cached_property
    def offsets(self) -> list[Index]:
        return [e.indices[0] for e in self.body if e.op == "load"] + [s.offset for s in self.stores]

    def cost(self) -> int:
        """Estimates the operations for each element."""
        return sum(20 if e.op in COSTLY else 4 if e.op in ("div", "sqrt", "rsqrt") else 1 for e in self._varying)

    @property
    def _varying(self) -> list[Expr]:
        return [e for e in self.body if e.vars and (not self.over or e.vars & set(self.over))]

    def affinity(self, var: Var) -> float:
        """Scores how contiguous the loop's memory traffic would be if it were vectorised along `var`."""
        score = 0.0
        for offset in self.offsets:
            step = offset.stride(var)
            fit = 0.0 if step == ZERO else 1.0 if step == ONE else 0.5 if step and step.constant == 2 else -1.0
            score += fit * size(offset.vars).example
        return score * min(var.extent.example / 8, 1) if score > 0 else score


@dataclass(frozen=True)
class Nest:
    outer: tuple[Var, ...]
    inner: tuple[Var, ...]
    """The variables that the stores range over within one row. A scatter may write one element twice along these."""
    stores: tuple[Store, ...]
    scan: str = ""
    """Each store writes the running sum, prod, max, min or logaddexp of its value along the one inner variable."""
    template: Template | None = None
    total: Expr | None = None
    """The load that stands for the template kernel's result in the stores, which are its epilogue."""
    schedule: Schedule | None = None
    """Its own schedule, if it has not the graph's."""
    block_rows: int = 0
    """If some stores sum columns, one task takes a block of this many consecutive rows, which is a power of two."""

    @property
    def block(self) -> Var:
        """Counts the blocks of rows, in the offsets of column sums."""
        return Var("block", ceil_div(size(self.outer), self.block_rows))

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(value for store in self.stores for value in store.values)

    @property
    def operands(self) -> tuple[View, ...]:
        return self.template.operands if self.template else ()

    @cached_property
    def inner_loops(self) -> list[InnerLoop]:
        """The loops over a row. Reductions that do not depend on each other share one, and the last one stores.

        Results that have one element to a row, such as a quantiser's scales, are stored in a loop over nothing.
        """
        depth: dict[Expr, int] = {}
        groups: dict[tuple[int, tuple[Var, ...]], list[Expr]] = {}
        for node in self.nodes:
            depth[node] = max((depth[c] for c in node.children), default=0)
            if node.op == "reduce":
                depth[node] = max(depth[node], *(depth[term] + 1 for term in terms_of(node)))
                groups.setdefault((depth[node], node.over), []).append(node)
        ordered = sorted(groups.items(), key=lambda group: group[0][0])
        loops = [InnerLoop(over, tuple(nodes)) for (_, over), nodes in ordered]
        per_row = tuple(s for s in self.stores if self.inner and not s.over and s.offset.vars <= set(self.outer))
        loops += [InnerLoop((), stores=per_row)] if per_row else []
        return [*loops, InnerLoop(self.inner, stores=tuple(s for s in self.stores if s not in per_row))]

    @cached_property
    def loads(self) -> list[Buffer]:
        loaded = (e.attr for e in self.nodes if e.op == "load" and e is not self.total)
        return list(dict.fromkeys([*(view.buffer for view in self.operands), *loaded]))

    @cached_property
    def reads(self) -> list[Buffer]:
        """The buffers that it only loads. One that it updates in place is among `writes` alone."""
        updated = {store.over for store in self.stores}
        return [buffer for buffer in self.loads if buffer not in updated]

    @property
    def writes(self) -> list[Buffer]:
        return [s.buffer for s in self.stores]

    @cached_property
    def symbols(self) -> list[Sym]:
        indices = [i for e in self.nodes for i in e.indices] + [s.offset for s in self.stores]
        indices += [v.extent for p in self.inner_loops for v in (*self.outer, *p.over)]
        indices += [n for view in self.operands for n in (*view.shape, *view.strides, view.start)]
        indices += self.template.sizes if self.template else ()
        return sorted({a for i in indices for a in i.atoms() if isinstance(a, Sym)}, key=lambda s: s.name)

    @cached_property
    def can_fail(self) -> bool:
        return any(e.op == "bounds_check" for e in self.nodes)

    @property
    def scatters(self) -> bool:
        return any(store.over for store in self.stores)

    @property
    def ranks(self) -> bool:
        return any(e.op == "pick" for e in self.nodes)

    @property
    def is_plain(self) -> bool:
        """Whether it only computes formulas and sums, so that a template kernel can take it in."""
        return not (self.template or self.scan or self.can_fail or self.scatters or self.ranks or self.block_rows)

    @cached_property
    def column(self) -> Var | None:
        """The outer variable to vectorise along, or None if that is better done within each row."""
        if self.ranks or self.block_rows:
            return None

        def across(var: Var) -> float:
            return sum(p.affinity(var) for p in self.inner_loops)

        best = max(reversed(self.outer), key=across, default=None)
        along = [max(map(p.affinity, p.over)) for p in self.inner_loops if p.over]
        return best if best and (not along or across(best) > sum(along)) else None

    @property
    def is_pointwise(self) -> bool:
        return len(self.inner_loops) == 1 and not self.inner

    @cached_property
    def readers(self) -> dict[Expr, list[Expr]]:
        found: dict[Expr, list[Expr]] = {}
        for node in self.nodes:
            for child in node.children:
                found.setdefault(child, []).append(node)
        return found

    def uses(self) -> Counter[Expr]:
        return Counter([c for e in self.nodes for c in e.children] + [s.value for s in self.stores])

    def summary(self) -> str:
        """Describes the nest in one line, for the reader of a kernel."""
        written, rows = ", ".join(b.name for b in self.writes), print_index(size(self.outer))
        if self.template:
            sizes = " x ".join(print_index(v.extent) for v in self.outer if v.extent != ONE)
            subject = f"{written}: {sizes}," if sizes else written
            return f"Writes {subject} from {self.template}."
        if self.scatters:
            return f"Updates {print_index(size((*self.outer, *self.inner)))} elements of {written}."
        if self.is_pointwise:
            return f"Writes {written}: {rows} independent elements."
        trips = [
            f"{' and '.join(r.attr for r in p.reductions)} over {print_index(p.length)}"
            for p in self.inner_loops
            if p.reductions
        ]
        trips.append((f"running {self.scan} of " if self.scan else "store ") + print_index(size(self.inner)))
        sums = f" Sums the columns of every {self.block_rows} rows." if self.block_rows else ""
        return f"Writes {written}. Per row, of {rows}: {', then '.join(trips)}.{sums}"

    def check(self) -> None:
        """Asserts the invariants that every backend relies on."""
        rows = set(self.outer)
        assert all(e.vars <= rows for e in self.nodes if e.op == "reduce"), "a reduction varies within its row"
        assert all(v.vars <= rows | set(p.over) for p in self.inner_loops for v in p.values), "an unbound variable"
        places = [
            (s.offset.vars, {self.block, *p.over} if s.sums_columns else {*rows, *p.over})
            for p in self.inner_loops
            for s in p.stores
            if not s.over
        ]
        assert all(used == every for used, every in places), "two iterations share an output"
        assert all(KINDS[s.buffer.dtype] == s.value.kind for s in self.stores), "a store of the wrong kind"
        assert not set(self.reads) & set(self.writes), "a nest reads what it writes"
        assert not self.scan or len(self.inner) == 1, "a scan needs exactly one inner variable"


def terms_of(reduction: Expr) -> tuple[Expr, ...]:
    """Returns the operands that a reduction needs inside its loop. It needs any others only afterwards."""
    if reduction.attr == "arg":
        return reduction.args[::2]
    return reduction.args[: 2 if reduction.attr == "top" else 1]


def size(variables: Iterable[Var]) -> Index:
    return product(v.extent for v in variables)
