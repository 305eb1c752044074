"""Prints a matmul and its pointwise epilogue as a Triton kernel."""

from gpu_runner.compiler.backends.scopes import Code
from gpu_runner.compiler.backends.triton.launching import Config, call, definition
from gpu_runner.compiler.backends.triton.tiling import next_power_of_2
from gpu_runner.compiler.backends.triton.values import TritonValues
from gpu_runner.compiler.ir.expr import Expr
from gpu_runner.compiler.ir.index import ONE, ZERO, Var, of, print_index
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Matmul

SMALLEST = 16
"""`tl.dot` takes no smaller block."""
GROUP = 8
"""This many blocks of rows sweep the columns together, so that both operands are found in the L2."""
# Rows, columns, depth, warps and stages. Without tensor cores both operands' blocks pass through registers, so
# float32's are shallow. All fit AMD's 64 kB of shared memory.
_SINGLE = ((64, 64, 16, 4, 3), (128, 64, 16, 8, 3), (32, 64, 32, 4, 2))
_HALF = ((128, 128, 32, 8, 3), (64, 128, 32, 4, 3), (64, 64, 64, 4, 3))


class TritonMatmul(TritonValues):
    def __init__(self, nest: Nest, name: str) -> None:
        super().__init__(nest)
        assert isinstance(nest.template, Matmul) and nest.total
        self.name, self.total, (left, right) = name, nest.total, nest.template.operands
        (self.matrix, self.row, self.column), self.depth = nest.outer, Var("k", left.shape[2])
        matrix, row, column, depth = map(of, (*nest.outer, self.depth))
        self.left, self.right = left.element((matrix, row, depth)), right.element((matrix, depth, column))
        self.is_single = left.buffer.dtype == "float32"
        axes = {"ROWS": self.row, "COLUMNS": self.column, "DEPTH": self.depth}
        self.configs: list[Config] = []
        for *sizes, warps, stages in _SINGLE if self.is_single else _HALF:
            tile = {
                k: min(n, max(next_power_of_2(v.extent.example), SMALLEST))
                for (k, v), n in zip(axes.items(), sizes, strict=True)
            }
            warps = max(min(warps, tile["ROWS"] * tile["COLUMNS"] // 256), 1)
            if all(tile != earlier for earlier, _ in self.configs):
                self.configs.append((tile, f"num_warps={warps}, num_stages={stages}"))

    def function(self) -> str:
        nest, (rows, columns) = self.nest, (print_index(v.extent) for v in (self.row, self.column))
        self.begin(nest.outer)
        self.line(f"down, across = tl.cdiv({rows}, ROWS), tl.cdiv({columns}, COLUMNS)")
        self.masks[self.matrix] = ""
        if self.matrix.extent != ONE:
            self.line("matrix, program = program // (down * across), program % (down * across)")
        self.line(f"first = program // ({GROUP} * across) * {GROUP}")
        self.line(f"group, within = tl.minimum(down - first, {GROUP}), program % ({GROUP} * across)")
        self._axis(self.row, "ROWS", "(first + within % group) * ROWS + tl.arange(0, ROWS)[:, None]")
        self._axis(self.column, "COLUMNS", "within // group * COLUMNS + tl.arange(0, COLUMNS)[None, :]")
        self.line("total = tl.zeros([ROWS, COLUMNS], tl.float32)")
        with self.block(f"for start in range(0, {print_index(self.depth.extent)}, DEPTH):"):
            self.line("steps = (start + tl.arange(0, DEPTH)).to(INDEX)")
            self.line(f"left = {self._operand(self.left, self.row, 'steps[None, :]', '[ROWS, DEPTH]')}")
            self.line(f"right = {self._operand(self.right, self.column, 'steps[:, None]', '[DEPTH, COLUMNS]')}")
            precision = ", input_precision=PRECISION" if self.is_single else ""
            self.line(f"total = tl.dot(left, right, total{precision})")
        self.scopes[0].known[self.total] = Code("total")
        for store in nest.stores:
            self.store(store, self.tensor(store.value).text, frozenset(nest.outer))
        return definition(self.name, nest, self.configs, self.scopes[0].lines, ["PRECISION"] if self.is_single else [])

    def launch(self) -> str:
        counts = [f"({print_index(self.matrix.extent)})"] if self.matrix.extent != ONE else []
        counts += [
            f'triton.cdiv({print_index(v.extent)}, tile["{k}"])'
            for v, k in ((self.row, "ROWS"), (self.column, "COLUMNS"))
        ]
        return call(self.name, self.nest, counts, ["_precision()"] if self.is_single else [])

    def _has_masked_tail(self, var: Var, block: str) -> bool:
        return var.extent % max(tile[block] for tile, _ in self.configs) != ZERO

    def _axis(self, var: Var, block: str, positions: str) -> None:
        self.line(f"{var.name} = {positions}")
        self.masks[var] = f"{var.name}_ok" if self._has_masked_tail(var, block) else ""
        if self.masks[var]:
            self.line(f"{var.name}_ok = {var.name} < {print_index(var.extent)}")

    def _operand(self, node: Expr, along: Var, steps: str, shape: str) -> str:
        """Prints the load of an operand's block, in its own dtype. The masked tail is zero, which adds nothing."""
        depth = self.depth
        self.var_names[depth] = steps
        inside = [self.masks[along]]
        if self._has_masked_tail(depth, "DEPTH"):
            inside.append(f"({steps} < {print_index(depth.extent)})")
        pointers = self.pointer(node.attr.name, node.indices[0])
        if not {along, depth} <= node.vars:
            pointers += f" + tl.zeros({shape}, INDEX)"
        mask = " & ".join(filter(None, inside))
        return f"tl.load({pointers}, mask={mask}, other=0)" if mask else f"tl.load({pointers})"
