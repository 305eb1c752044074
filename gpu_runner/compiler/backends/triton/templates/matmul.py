"""Prints a matmul with its further terms, or two that share an operand, and the epilogue as a Triton kernel."""

from typing import NamedTuple

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.guards import print_shape
from gpu_runner.compiler.backends.scopes import Code
from gpu_runner.compiler.backends.triton.launching import Config, call
from gpu_runner.compiler.backends.triton.templates.base import SMALLEST, Tile, Tiles, TritonTemplate, covering
from gpu_runner.compiler.ir.expr import BYTES, COSTLY
from gpu_runner.compiler.ir.index import ONE, ZERO, Var, of, print_index
from gpu_runner.compiler.ir.nest import Nest, size
from gpu_runner.compiler.ir.templates import Matmul, MatmulPair, Term, View

GROUP = 8
"""This many blocks of rows sweep the columns together, so that both operands are found in the L2."""
FEW_ROWS = 32
SHALLOW = 32
_TOTALS = ("total", "total2")
WORTH_TMA = 2**31
"""With fewer multiply-adds, the host takes longer to make the descriptors than the GPU to multiply."""
# Rows, columns and depth. Two matmuls share the columns. Hopper's tiles take up to 192 kB of shared memory, Ampere's
# fit the 99 kB of its smaller chips, and the others fit AMD's 64 kB.
_HALF: Tiles = {
    "hopper": ((128, 256, 64, 8, 4), (128, 128, 64, 8, 5), (64, 128, 64, 4, 4)),
    "ampere": ((128, 256, 32, 8, 4), (128, 128, 32, 8, 4), (64, 64, 64, 4, 3)),
    "amd": ((128, 256, 32, 8, 2), (128, 128, 32, 8, 2), (64, 64, 64, 4, 2)),
}
# Reading the right operand is all the work here, so narrow blocks spread it over many programs.
_FEW_ROWS: Tiles = {"any": ((32, 64, 128, 4, 3), (32, 32, 128, 2, 4), (16, 64, 64, 4, 3))}
# Without tensor cores both operands' blocks pass through registers, so float32's are shallow.
_SINGLE: Tiles = {"any": ((128, 64, 16, 8, 3), (64, 64, 16, 8, 3), (32, 64, 16, 4, 2))}


class _Operand(NamedTuple):
    name: str
    view: View
    is_left: bool

    @property
    def blocks(self) -> tuple[str, str]:
        return ("ROWS", "DEPTH") if self.is_left else ("DEPTH", "COLUMNS")

    @property
    def tma_axes(self) -> list[int]:
        """The axes of its tensor descriptor, the contiguous one last. It has none if TMA can never load it."""
        shape, strides = self.view.shape, self.view.strides
        axes = [0] if shape[0] != ONE and strides[0] != ZERO else []
        axes += [1, 2] if strides[2] == ONE else [2, 1]
        steps = [strides[axis].example * BYTES[self.view.buffer.dtype] for axis in axes[:-1]]
        return axes if strides[axes[-1]] == ONE and all(step and step % 16 == 0 for step in steps) else []


class TritonMatmul(TritonTemplate):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest, schedule, name)
        template = nest.template
        assert isinstance(template, Matmul | MatmulPair)
        matmuls = (template,) if isinstance(template, Matmul) else (template.first, template.second)
        (self.matrix, self.row, self.column), self.depth = nest.outer, Var("k", matmuls[0].left.shape[2])
        self.operands: dict[tuple[View, bool], _Operand] = {}
        self.totals: dict[str, list[str]] = {}
        """The names of the two operands of each accumulator."""
        for suffix, matmul in zip(("", "2"), matmuls, strict=False):
            sides = _Operand(f"left{suffix}", matmul.left, True), _Operand(f"right{suffix}", matmul.right, False)
            self.totals[f"total{suffix}"] = [self.operands.setdefault((s.view, s.is_left), s).name for s in sides]
        self.terms, self.results = matmuls[0].terms, max(len(matmuls), matmuls[0].results)
        self.is_single = any(view.buffer.dtype == "float32" for view in template.operands)
        has_few_rows = self.row.extent.example <= FEW_ROWS
        is_large = size(nest.outer).example * template.depth >= WORTH_TMA and not self.is_single
        self.described = [operand for operand in self.operands.values() if is_large and operand.tma_axes]
        self.add_configs(_SINGLE if self.is_single else _FEW_ROWS if has_few_rows else _HALF, self._fitted)

    def _fitted(self, tile: Tile) -> Config:
        rows, columns, depth, warps, stages = tile
        lefts = sum(operand.is_left for operand in self.operands.values())
        rows, columns = rows // lefts, columns // max(len(self.operands) - lefts, self.results // lefts)
        # An epilogue's own blocks, and its longer functions, need registers beside the accumulators.
        whole = {self.row, self.column}
        blocks = sum(e.op == "load" and e is not self.nest.total and whole <= e.vars for e in self.nest.nodes)
        blocks += sum(e.op in COSTLY - {"exp"} for e in self.nest.nodes)
        if (blocks or len(self.nest.stores) > 1) and rows * columns * self.results > 128 * 128:
            columns //= 2
        wanted = {"ROWS": (rows, self.row), "COLUMNS": (columns, self.column), "DEPTH": (depth, self.depth)}
        sizes = {block: max(min(most, covering(var.extent)), SMALLEST) for block, (most, var) in wanted.items()}
        warps = max(min(warps, sizes["ROWS"] * sizes["COLUMNS"] * self.results // 256), 1)
        return sizes, f"num_warps={warps}, num_stages={stages}" + (", pre_hook=_fit_tiles" if self.described else "")

    def function(self) -> str:
        nest, (rows, columns) = self.nest, (print_index(v.extent) for v in (self.row, self.column))
        self.begin(nest.outer)
        self.line(f"down, across = tl.cdiv({rows}, ROWS), tl.cdiv({columns}, COLUMNS)")
        self.masks[self.matrix] = ""
        if self.matrix.extent != ONE:
            self.line("matrix, program = program // (down * across), program % (down * across)")
        self.line(f"first = program // ({GROUP} * across) * {GROUP}")
        self.line(f"group, within = tl.minimum(down - first, {GROUP}), program % ({GROUP} * across)")
        self.line("row_start, col_start = (first + within % group) * ROWS, within // group * COLUMNS")
        self.axis(self.row, "row_start + tl.arange(0, ROWS)[:, None]", "ROWS", "row_ok")
        self.axis(self.column, "col_start + tl.arange(0, COLUMNS)[None, :]", "COLUMNS", "col_ok")
        for total in _TOTALS[: self.results]:
            self.line(f"{total} = tl.zeros([ROWS, COLUMNS], tl.float32)")
        for k, term in enumerate(self.terms):
            self._add_term(term, f"_term{k}")
        with self.block(f"for start in range(0, {print_index(self.depth.extent)}, DEPTH):"):
            self.line("steps = (start + tl.arange(0, DEPTH)).to(INDEX)")
            for operand in self.operands.values():
                self._load_operand(operand)
            for total, (left, right) in self.totals.items():
                self.line(f"{total} = tl.dot({left}, {right}, {total}{self._precision})")
        for node in nest.nodes:
            if node is nest.total or node.op == "result":
                self.scopes[0].known[node] = Code("total" if node is nest.total else "total2")
        self.epilogue()
        return self.defined(["PRECISION"] if self.is_single else [], [f"{o.name}_tiles" for o in self.described])

    def launch(self) -> str:
        counts = [self.factor(self.matrix.extent)]
        counts += [
            f'triton.cdiv({print_index(v.extent)}, tile["{k}"])'
            for v, k in ((self.row, "ROWS"), (self.column, "COLUMNS"))
        ]
        options = ["_precision()"] if self.is_single else list(map(_descriptor, self.described))
        return call(self.name, self.nest, counts, options)

    @property
    def _precision(self) -> str:
        return ", input_precision=PRECISION" if self.is_single else ""

    def _add_term(self, term: Term, name: str) -> None:
        """Prints a further matmul's own loop. An adapter's rank takes one block, of the least size that covers it."""
        depth, total = Var(f"{name}_k", term.matmul.left.shape[2]), _TOTALS[term.result]
        block = covering(depth.extent) if depth.extent.example <= SHALLOW else "DEPTH"
        left = _Operand(f"{name}_left", term.matmul.left, True)
        right = _Operand(f"{name}_right", term.matmul.right, False)
        with self.block(f"for start in range(0, {print_index(depth.extent)}, {block}):"):
            self.line(f"{name}_steps = (start + tl.arange(0, {block})).to(INDEX)")
            for operand in (left, right):
                self.line(self._plain_load(operand, depth, f"{name}_steps", block))
            if term.scale == 1:
                self.line(f"{total} = tl.dot({left.name}, {right.name}, {total}{self._precision})")
            else:
                self.line(f"{total} += tl.dot({left.name}, {right.name}{self._precision}) * {term.scale!r}")

    def _plain_load(self, operand: _Operand, depth: Var, steps: str, block: str | int) -> str:
        axes = (self.row, depth) if operand.is_left else (depth, self.column)
        steps = self.var_names[depth] = f"{steps}[None, :]" if operand.is_left else f"{steps}[:, None]"
        masks = [self.masks[self.row if operand.is_left else self.column], self.in_range(steps, depth.extent, block)]
        element = operand.view.element((of(self.matrix), *map(of, axes)))
        shape = f"[ROWS, {block}]" if operand.is_left else f"[{block}, COLUMNS]"
        return f"{operand.name} = {self.block_of(element, axes, shape, masks)}"

    def _load_operand(self, operand: _Operand) -> None:
        plain = self._plain_load(operand, self.depth, "steps", "DEPTH")
        if operand not in self.described:
            self.line(plain)
            return
        starts = ("matrix", "row_start", "start") if operand.is_left else ("matrix", "start", "col_start")
        order = operand.tma_axes
        text = f"{operand.name}_tiles.load([{', '.join(f'{starts[axis]}.to(tl.int32)' for axis in order)}])"
        if len(order) == 3:
            text += f".reshape({', '.join(operand.blocks[axis - 1] for axis in order[1:])})"
        with self.block(f"if {operand.name}_tiles is None:"):
            self.line(plain)
        with self.block("else:"):
            self.line(f"{operand.name} = {text}{'' if order[-1] == 2 else '.T'}")


def _descriptor(operand: _Operand) -> str:
    view, order = operand.view, operand.tma_axes
    shape, strides = (print_shape(tuple(sizes[axis] for axis in order)) for sizes in (view.shape, view.strides))
    blocks = ", ".join(f'"{operand.blocks[axis - 1]}"' for axis in order[-2:])
    return f"_tiles({view.buffer.name}, {print_index(view.start)}, {shape}, {strides}, {blocks})"
