"""Prints attention's gradients as two Triton kernels, so that no two programs add to one element.

In the first, a program takes a block of rows through the keys twice: once for the softmax's statistics, and once for
the queries' gradients. In the second, a program takes a block of keys through the rows. The statistics include which
keys count for each row, so the later loops skip whatever any kind of mask hides.

The statistics are exact only for the very scores that they were taken of, since the last bit of a large logit moves its
weight by a percent. So both kernels multiply in the same order and in the same tile, which is not autotuned.
"""

import math
from collections import Counter
from dataclasses import replace

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.scopes import Code, shortest
from gpu_runner.compiler.backends.triton.launching import Config, call
from gpu_runner.compiler.backends.triton.templates.base import SMALLEST, Tile, Tiles, TritonTemplate, covering
from gpu_runner.compiler.ir.attention import STATISTICS, AttentionGradients
from gpu_runner.compiler.ir.expr import Expr, walk
from gpu_runner.compiler.ir.index import ZERO, Var, of, print_index
from gpu_runner.compiler.ir.masks import Masks
from gpu_runner.compiler.ir.nest import Nest

# Rows and keys, for heads of up to 64 numbers.
_HALF: Tiles = {"any": ((64, 64, 4, 2),)}
_SINGLE: Tiles = {"any": ((32, 32, 8, 2),)}
_NAMES = dict(zip(STATISTICS, ("max0", "inverse", "expected", "earliest", "end"), strict=True))
_BLOCKS = {"query": "query_block", "key": "key_block", "value": "values", "upstream": "upstream_block"}


class _TritonGradients(TritonTemplate):
    kept: str
    """The name of the block that a program keeps, while it steps along the other."""

    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest, schedule, name)
        assert isinstance(nest.template, AttentionGradients)
        self.flash, (self.matrix, self.row, self.column) = nest.template, nest.outer
        self.uses += Counter(child for node in self.flash.nodes for child in node.children)
        self.along = {"ROWS": self.row, "KEYS": self.flash.place}
        self.lengths = {v: covering(of(v.extent.largest)) for v in (self.flash.channel, self.column)}
        self.is_single = "float32" in (*self.flash.dtypes, *(gradient.dtype for gradient in self.flash.gradients))
        self.scale = shortest(self.flash.factor * math.log2(math.e))
        self.add_configs(_SINGLE if self.is_single else _HALF, self._fitted)

    def _fitted(self, tile: Tile) -> Config:
        *wanted, warps, stages = tile
        excess = max(*self.lengths.values(), 64) // 64
        shrink = excess if self.is_single else max(excess // 2, 1)
        sizes = {
            block: max(min(most // shrink, covering(var.extent)), SMALLEST)
            for (block, var), most in zip(self.along.items(), wanted, strict=True)
        }
        return sizes, f"num_warps={warps if excess == 1 else 8}, num_stages={stages if excess == 1 else 1}"

    def launch(self) -> str:
        kept = self.kept
        counts = [
            self.factor(self.matrix.extent),
            f'triton.cdiv({print_index(self.along[kept].extent)}, tile["{kept}"])',
        ]
        # A logit that is fused into the subtraction of the max is no longer the one that the max was taken of.
        options = [*(["_attention_precision()"] if self.is_single else []), "enable_fp_fusion=False"]
        return call(self.name, self.nest, counts, options)

    def _begin_program(self) -> None:
        kept = self.kept
        self.begin([self.matrix, self.along[kept], self.flash.channel, self.column])
        self.masks[self.matrix] = ""
        self.line(f"down = tl.cdiv({print_index(self.along[kept].extent)}, {kept})")
        self.line("matrix = program // down")
        for var, mask in ((self.flash.channel, "depth_ok"), (self.column, "col_ok")):
            self.axis(var, f"tl.arange(0, {self.lengths[var]})[None, :].to(INDEX)", self.lengths[var], mask)

    def _load_rows(self, block: str) -> None:
        flash = self.flash
        self.axis(self.row, f"({block} * ROWS + tl.arange(0, ROWS)[:, None]).to(INDEX)", "ROWS", "row_ok")
        self._load_block("query", flash.query, "ROWS", flash.channel)
        self._load_block("upstream", flash.upstream, "ROWS", self.column)

    def _load_keys(self, block: str) -> None:
        """Loads blocks whose rows are the keys, and leaves the keys running across, as they do in a block of scores."""
        flash = self.flash
        self.line(f"steps = ({block} * KEYS + tl.arange(0, KEYS)).to(INDEX)")
        self.axis(flash.place, "steps[:, None]", "KEYS", "key_ok")
        self._load_block("key", flash.key, "KEYS", flash.channel)
        if flash.d_probability:
            self._load_block("value", flash.value, "KEYS", self.column)
        self.axis(flash.place, "steps[None, :]", "KEYS", "key_ok")

    def _load_block(self, role: str, node: Expr, block: str, across: Var) -> None:
        axes, dtype = (self.along[block], across), self.flash.dtypes[role in ("value", "upstream")]
        text = self.block_of(node, axes, f"[{block}, {self.lengths[across]}]", [self.masks[v] for v in axes])
        self.line(f"{_BLOCKS[role]} = {text}{'' if node.attr.dtype == dtype else f'.to(tl.{dtype})'}")

    def _dot(self, *operands: str) -> str:
        return f"tl.dot({', '.join(operands)}{', input_precision=PRECISION' if self.is_single else ''})"

    def _inside(self, text: str, otherwise: str = "0.0") -> str:
        """Overwrites the masked tails of a block of scores."""
        mask = " & ".join(filter(None, (self.masks[var] for var in self.along.values())))
        return f"tl.where({mask}, {text}, {otherwise})" if mask else text

    def _logits(self) -> None:
        """Defines a block of logits, and of `d_probabilities`."""
        flash, known = self.flash, self.scopes[-1].known
        self.line(f"scores = {self._dot('query_block', 'key_block.T')}")
        known[flash.score] = Code("scores")
        logits = self._inside(self.tensor(flash.logit).text, 'float("-inf")')
        logits = logits if flash.score in walk([flash.logit]) else f"tl.broadcast_to({logits}, [ROWS, KEYS])"
        self.line(f"logit_block = {logits}")
        if flash.d_probability:
            self.line(f"d_scores = {self._dot('upstream_block', 'values.T')}")
            known[flash.held("d_weight")] = Code("d_scores")
            self.line(f"d_probabilities = {self._inside(self.tensor(flash.d_probability).text)}")

    def _accumulate(self) -> None:
        """Adds a block of scores to each gradient."""
        flash, known = self.flash, self.scopes[-1].known
        self._logits()
        self.line(f"probabilities = tl.exp2((logit_block - max0) * {self.scale}) * inverse")
        known[flash.held("probability")] = Code("probabilities")
        if flash.d_score and any(gradient.role != "value" for gradient in flash.gradients):
            self.line("d_logits = probabilities * (d_probabilities - expected)")
            known[flash.held("d_logit")] = Code("d_logits")
            self.line(f"d_scores = {self._inside(self.tensor(flash.d_score).text)}")
        for role, dtype, _ in flash.gradients:
            if role == "value":
                self.line(f"weights = {self._inside(self.tensor(flash.weight).text)}")
            left = f"{'weights' if role == 'value' else 'd_scores'}.to(tl.{dtype}){'' if role == 'query' else '.T'}"
            right = _BLOCKS[{"query": "key", "key": "query", "value": "upstream"}[role]]
            self.line(f"{role}_total = {self._dot(left, f'{right}.to(tl.{dtype})', f'{role}_total')}")

    def _begin_totals(self) -> None:
        for role, *_ in self.flash.gradients:
            length = self.lengths[self.flash.axes_of(role)[2]]
            self.line(f"{role}_total = tl.zeros([{self.kept}, {length}], tl.float32)")

    def _finished(self) -> str:
        names = _NAMES | {role: f"{role}_total" for role, *_ in self.flash.gradients}
        self.scopes[0].known = {node: Code(names[node.attr]) for node in self.nest.nodes if node.op == "result"}
        var = self.along[self.kept]
        for store in self.nest.stores:
            # An axis of length 1 drops out of an offset, but the block still has rows along it to mask.
            offset = store.offset if var in store.offset.vars else store.offset + of(var)
            self.store(replace(store, offset=offset), self.tensor(store.value).text, offset.vars)
        return self.defined(["PRECISION"] if self.is_single else [])


class TritonQueryGradients(_TritonGradients):
    kept = "ROWS"

    def function(self) -> str:
        flash = self.flash
        every_block = f"0, tl.cdiv({print_index(flash.place.extent)}, KEYS)"
        self._begin_program()
        # Under a causal mask the last rows have the most keys, so they start first.
        self._load_rows("(down - 1 - program % down)")
        if not self.masks[self.row]:
            self.line("row_ok = tl.full([ROWS, 1], True, tl.int1)")
        self._find_statistics(every_block)
        if flash.gradients:
            self._begin_totals()
            self.line(f"first, last = _blocks_in_view({every_block}, earliest, end, row_ok, KEYS)")
            with self.block("for block in range(first, last):", variables=[flash.place]):
                self._load_keys("block")
                self._accumulate()
        return self._finished()

    def _find_statistics(self, every_block: str) -> None:
        flash, keys = self.flash, print_index(self.flash.place.extent)
        if hard := Masks.of(flash.logit, flash.score, flash.place).hard:
            limits = ", ".join(self.tensor(limit).text for limit in hard.limits(flash.place.extent))
            self.line(f"first, last = _blocks_in_view({every_block}, {limits}, row_ok, KEYS)")
        self.line(f"max0 = tl.full([ROWS, 1], {self.neutral('safe_max', 'f32')}, tl.float32)")
        self.line("sum0, expected = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, 1], tl.float32)")
        self.line("earliest, end = tl.zeros([ROWS, 1], tl.int32), tl.zeros([ROWS, 1], tl.int32)")
        with self.block(f"for block in range({'first, last' if hard else every_block}):", variables=[flash.place]):
            self._load_keys("block")
            self._logits()
            state, given = "max0, sum0, expected, earliest, end", "d_probabilities" if flash.d_probability else "0.0"
            keys_and_scale = f"block * KEYS, (block + 1) * KEYS, {self.scale}"
            self.line(f"{state} = _add_to_statistics(logit_block, {given}, {state}, {keys_and_scale})")
        self.line(f"inverse = 1 / {'tl.where(sum0 == 0, 1, sum0)' if flash.is_safe else 'sum0'}")
        self.line("expected *= inverse")
        self.line("# A NaN in a row's softmax or in its gradient reaches every key.")
        self.line('is_finite = tl.abs(expected) < float("inf")')
        self.line(f"earliest, end = tl.where(is_finite, earliest, 0), tl.where(is_finite, end, {keys}).to(tl.int32)")


class TritonKeyGradients(_TritonGradients):
    kept = "KEYS"

    def function(self) -> str:
        statistics = dict(zip(_NAMES.values(), self.flash.statistics, strict=True))
        self._begin_program()
        self._load_keys("program % down")
        self._begin_totals()
        ranges = [statistics.pop(name) for name in ("earliest", "end")]
        given = [f"{node.attr.name} + ({self.index(node.indices[0].substitute({self.row: ZERO}))})" for node in ranges]
        given += [print_index(self.row.extent), "program % down * KEYS", "(program % down + 1) * KEYS"]
        self.line(f"first, last = _rows_that_see({', '.join(given)}, ROWS)")
        with self.block("for block in range(first, last):", variables=[self.row]):
            self._load_rows("block")
            for name, node in statistics.items():
                self.line(f"{name} = {self.tensor(node).text}")
            self._accumulate()
        self.axis(self.flash.place, "steps[:, None]", "KEYS", "key_ok")
        return self._finished()
