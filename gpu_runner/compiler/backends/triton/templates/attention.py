"""Prints flash attention as a Triton kernel. A program takes a block of rows through the blocks of keys.

It has up to three loops. The first takes the blocks that are wholly in view, and does no masking. The second takes
those at the edges of the masks. The third looks at what a soft mask hides, in case that counts after all.
"""

import math
from collections import Counter

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.scopes import ATOM, Code, indented, shortest
from gpu_runner.compiler.backends.triton.launching import Config, call
from gpu_runner.compiler.backends.triton.templates.base import SMALLEST, Tile, Tiles, TritonTemplate, covering
from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import Expr, apply, const, walk
from gpu_runner.compiler.ir.index import Var, of, print_index
from gpu_runner.compiler.ir.masks import Masks, Span
from gpu_runner.compiler.ir.nest import Nest

NEGLIGIBLE = 1000
"""A logit this far below its row's largest has a weight of exactly zero, even in float64."""
# Rows and keys, for heads of up to 128 half-precision numbers. Wider heads get smaller tiles.
_HALF: Tiles = {
    "hopper": ((128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3)),
    "ampere": ((128, 64, 8, 2), (64, 32, 4, 3)),
    "amd": ((128, 32, 4, 1), (64, 32, 4, 1)),
}
_SINGLE: Tiles = {"any": ((64, 32, 4, 2), (32, 32, 4, 2))}


class TritonAttention(TritonTemplate):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest, schedule, name)
        assert isinstance(nest.template, FlashAttention)
        self.flash, (self.matrix, self.row, self.column) = nest.template, nest.outer
        self.found = Masks.of(self.flash.logit, self.flash.score, self.flash.place)
        self.uses += Counter(child for node in self.flash.nodes for child in node.children)
        self.depth, self.width = (covering(of(v.extent.largest)) for v in (self.flash.channel, self.column))
        self.is_single = "float32" in self.flash.dtypes
        self.precision = "PRECISION" if self.is_single else "None"
        self.add_configs(_SINGLE if self.is_single else _HALF, self._fitted)
        if self.found.conditions or self.found.may_hide_more:
            # Testing each block stalls the loads' pipeline, so it pays only if the mask hides enough.
            firsts = {sizes.get("GPU"): (sizes, options) for sizes, options in reversed(self.configs)}
            self.configs = [({**sizes, "SKIPS": True}, options) for sizes, options in self.configs]
            self.configs += [({**sizes, "SKIPS": False}, options) for sizes, options in reversed(firsts.values())]

    def _fitted(self, tile: Tile) -> Config:
        rows, keys, warps, stages = tile
        excess = max(max(self.depth, self.width) // (64 if self.is_single else 128), 1)
        # A mask or a bias that is read for every score takes as many registers as the scores.
        is_heavy = any(e.op == "load" and {self.row, self.flash.place} <= e.vars for e in walk([self.flash.logit]))
        if keys > 64 and (is_heavy or excess > 1):
            keys, stages = 64, stages + 1
        rows, keys = rows // excess if self.is_single else rows, keys // excess
        wanted = {"ROWS": (rows, self.row), "KEYS": (keys, self.flash.place)}
        sizes = {block: max(min(most, covering(var.extent)), SMALLEST) for block, (most, var) in wanted.items()}
        return sizes, f"num_warps={warps if sizes['ROWS'] >= 128 else 4}, num_stages={stages}"

    def function(self) -> str:
        flash, found = self.flash, self.found
        self._begin_tile()
        self.line(f"max0 = tl.full([ROWS], {self.neutral('safe_max', 'f32')}, tl.float32)")
        self.line(f"sum0, total = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, {self.width}], tl.float32)")
        length = self.factor(flash.place.extent)
        if not (found.hard or found.soft or flash.part):
            self._loop(f"range({length} // KEYS)", "block", is_inside=True)
            if self.in_range("", flash.place.extent, "KEYS"):
                self._loop(f"range({length} // KEYS, tl.cdiv({length}, KEYS))", "block")
        else:
            self._find_blocks()
            self._loop("range(inner_first, inner_last)", "block", is_inside=True)
            self.line("# The blocks on either side of those are masked in part.")
            self._loop(*_around("first", "last", "inner_first", "inner_last"))
        if found.soft:
            self._hidden_blocks()
        results = {"total": "total", "max": "max0[:, None]", "sum": "sum0[:, None]"}
        self.scopes[0].known |= {node: Code(results[node.attr]) for node in self.nest.nodes if node.op == "result"}
        if self.nest.total:
            self.line(f"total *= 1 / {'tl.where(sum0 == 0, 1, sum0)' if flash.is_safe else 'sum0'}[:, None]")
            self.scopes[0].known[self.nest.total] = Code("total")
        self.epilogue()
        return self.defined(["PRECISION"] if self.is_single else [])

    def launch(self) -> str:
        counts = [self.factor(v.extent) for v in (self.matrix, self.flash.part) if v]
        counts.append(f'triton.cdiv({print_index(self.row.extent)}, tile["ROWS"])')
        # A logit that is fused into the subtraction of the max is no longer the one that the max was taken of.
        options = [*(["_attention_precision()"] if self.is_single else []), "enable_fp_fusion=False"]
        return call(self.name, self.nest, counts, options)

    def _begin_tile(self) -> None:
        flash, rows = self.flash, print_index(self.row.extent)
        self.begin([*self.nest.outer, flash.channel, *filter(None, [flash.part])])
        self.masks |= dict.fromkeys(filter(None, [self.matrix, flash.part]), "")
        if flash.part:
            parts = print_index(flash.part.extent)
            self.line(f"part, program = program % {parts}, program // {parts}")
        self.line(f"down = tl.cdiv({rows}, ROWS)")
        self.line("matrix = program // down")
        # Under a causal mask the last rows have the most keys, so they start first.
        self.axis(self.row, "(down - 1 - program % down) * ROWS + tl.arange(0, ROWS)[:, None]", "ROWS", "row_ok")
        if not self.masks[self.row] and (self.found.hard or self.found.soft or flash.part):
            self.line("row_ok = tl.full([ROWS, 1], True, tl.int1)")
        self.axis(flash.channel, f"tl.arange(0, {self.depth})[None, :].to(INDEX)", self.depth, "depth_ok")
        self.axis(self.column, f"tl.arange(0, {self.width})[None, :].to(INDEX)", self.width, "col_ok")
        query, axes, shape = flash.query, (self.row, flash.channel), f"[ROWS, {self.depth}]"
        if query.op == "load" and len(query.indices) == 1:
            text = self._operand(query, axes, shape, [self.masks[v] for v in axes], flash.dtypes[0])
        else:
            text = self.tensor(query).text
            text = f"tl.where(depth_ok, {text}, 0.0)" if self.masks[flash.channel] else text
            text = f"tl.broadcast_to({text}, {shape}).to(tl.{flash.dtypes[0]})"
        self.line(f"query_block = {text}")

    def _find_blocks(self) -> None:
        """Defines three ranges of blocks, each within the one before: not hidden for sure, in view, wholly in view."""
        found, part = self.found, self.flash.part
        outer = "low, high" if found.soft else "first, last"
        self.line(f"{outer} = 0, tl.cdiv({print_index(self.flash.place.extent)}, KEYS)")
        if found.hard:
            self.line(f"{outer} = _blocks_in_view({outer}, {self._limits(found.hard)})")
        if part:
            self.line(f"{outer} = _blocks_of_part({outer}, part, {print_index(part.extent)})")
        limits = (
            self._limits(found.hard & found.soft) if found.soft or not found.hard else "earliest, end, row_ok, KEYS"
        )
        if found.soft:
            self.line(f"first, last = _blocks_in_view(low, high, {limits})")
        self.line(f"inner_first, inner_last = _blocks_wholly_in_view(first, last, {limits})")

    def _limits(self, span: Span) -> str:
        for name, limit in zip(("earliest", "end"), span.limits(self.flash.place.extent), strict=True):
            self.line(f"{name} = {self.tensor(limit).text}")
        return "earliest, end, row_ok, KEYS"

    def _hidden_blocks(self) -> None:
        steps, block = _around("low", "high", "first", "last")
        if not self.found.fills:
            self.line("# The mask hides the other blocks, unless a score there is NaN or a row has nothing in view.")
            self._loop(steps, block, is_hidden=True)
            return
        fills = [self.tensor(fill).within(ATOM) for fill in self.found.fills]
        counts = " | ".join(f"({self._floor()} <= {fill})" for fill in fills)
        self.line("# The mask hides the other blocks, unless a row has nothing larger in view.")
        with self.block(f"if {self._any(counts if len(fills) == 1 else f'({counts})')}:"):
            self._loop(steps, block, is_hidden=True)

    def _loop(self, steps: str, block: str, is_inside: bool = False, is_hidden: bool = False) -> None:
        flash, found, place = self.flash, self.found, self.flash.place
        with self.block(f"for block in {steps}:", variables=[place]) as scope:
            self.line(f"steps = ({block} * KEYS + tl.arange(0, KEYS)).to(INDEX)")
            self.masks[place] = ""
            if is_inside:
                self.line(f"{place.name} = steps[None, :]")
            else:
                self.axis(place, "steps[None, :]", "KEYS", "key_ok")
            # Where a test opens a branch, the rest of the loop is in it.
            branches = []
            if found.conditions:
                in_view = const(True, "bool")
                for condition, value in found.conditions:
                    in_view &= condition if value else apply("not", condition)
                self.line(f"if not SKIPS or {self._any(self.tensor(in_view).within(ATOM), place)}:")
                branches.append(len(scope.lines))
            self.line(f"key_block = {self._along_keys(flash.key, flash.channel, self.depth, flash.dtypes[0])}")
            precision = ", input_precision=PRECISION" if self.is_single else ""
            self.line(f"scores = tl.dot(query_block, key_block.T{precision})")
            scope.known[flash.score] = Code("scores")
            logits = self.tensor(found.inside if is_inside else flash.logit).text
            if self.masks[place]:
                logits = f'tl.where(key_ok, {logits}, float("-inf"))'
            if flash.score not in walk([found.inside if is_inside else flash.logit]):
                logits = f"tl.broadcast_to({logits}, [ROWS, KEYS])"
            if logits != "scores":
                self.line(f"scores = {logits}")
            if is_hidden or found.may_hide_more:
                self.line(f"if {'' if is_hidden else 'not SKIPS or '}{self._any(f'~(scores < {self._floor()})')}:")
                branches.append(len(scope.lines))
            self.line(f"values = {self._along_keys(flash.value, self.column, self.width, flash.dtypes[1])}")
            scale = shortest(flash.factor * math.log2(math.e))
            options = f"{scale}, {self.precision}, {self._dropout()}"
            self.line(f"max0, sum0, total = _attend(scores, values, max0, sum0, total, {options})")
            for start in branches:
                scope.lines[start:] = indented(scope.lines[start:])

    def _dropout(self) -> str:
        if not self.flash.dropout:
            return "None"
        factors = self.tensor(self.flash.dropout).text
        return f"tl.where(key_ok, {factors}, 0.0)" if self.masks[self.flash.place] else factors

    def _floor(self) -> str:
        return f"max0[:, None] - {shortest(NEGLIGIBLE / self.flash.factor)}"

    def _any(self, flags: str, *others: Var) -> str:
        return f"_any({' & '.join(filter(None, [flags, *(self.masks[v] for v in (self.row, *others))]))})"

    def _along_keys(self, node: Expr, across: Var, block: int, dtype: str) -> str:
        """Prints the load of a block of keys or values, whose rows are the keys."""
        place = self.flash.place
        self.var_names[place] = "steps[:, None]"
        masks = [self.in_range("steps[:, None]", place.extent, "KEYS") if self.masks[place] else "", self.masks[across]]
        text = self._operand(node, (place, across), f"[KEYS, {block}]", masks, dtype)
        del self.var_names[place]
        return text

    def _operand(self, node: Expr, axes: tuple[Var, Var], shape: str, masks: list[str], dtype: str) -> str:
        return self.block_of(node, axes, shape, masks) + ("" if node.attr.dtype == dtype else f".to(tl.{dtype})")


def _around(first: str, last: str, gap_first: str, gap_last: str) -> tuple[str, str]:
    """Prints a range of steps and the block of each, which go through the blocks that lie outside a gap."""
    gap = f"({gap_last} - {gap_first})"
    return f"range({first}, {last} - {gap})", f"tl.where(block < {gap_first}, block, block + {gap})"
