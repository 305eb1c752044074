"""What the Triton templates share: a tile's axes, its operands' loads, its epilogue and its autotuning configs."""

from collections.abc import Callable, Mapping, Sequence

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.triton.launching import Config, definition
from gpu_runner.compiler.backends.triton.tiling import next_power_of_2
from gpu_runner.compiler.backends.triton.values import TritonValues
from gpu_runner.compiler.ir.expr import Expr
from gpu_runner.compiler.ir.index import ZERO, Index, Var, print_index
from gpu_runner.compiler.ir.nest import Nest

SMALLEST = 16
"""`tl.dot` takes no smaller block."""
Tile = tuple[int, ...]
"""A tile is the sizes of its blocks, and then its warps and its stages."""
Tiles = Mapping[str, Sequence[Tile]]
"""The tiles for each kind of GPU that `_gpu` in kernel.py can name, or for `any`. The likeliest comes first."""


def covering(length: Index) -> int:
    return max(next_power_of_2(length.example), SMALLEST)


class TritonTemplate(TritonValues):
    def __init__(self, nest: Nest, schedule: Schedule, name: str) -> None:
        super().__init__(nest)
        self.name, self.configs, self.only_tile = name, list[Config](), schedule.only_tile

    def add_configs(self, tiles: Tiles, fitted: Callable[[Tile], Config]) -> None:
        for gpu, listed in tiles.items():
            rows, across, *rest = listed[-1]
            chosen = listed if self.only_tile is None else listed[self.only_tile :][:1] or [(rows, across // 2, *rest)]
            for sizes, options in map(fitted, chosen):
                config = ({"GPU": gpu} if len(tiles) > 1 else {}) | dict(sizes), options
                if all(config[0] != earlier for earlier, _ in self.configs):
                    self.configs.append(config)

    def defined(self, constants: Sequence[str], extras: Sequence[str] = ()) -> str:
        prune = "_suited" if "GPU" in self.configs[0][0] else ""
        return definition(self.name, self.nest, self.configs, self.scopes[0].lines, constants, extras, prune)

    def in_range(self, positions: str, length: Index, block: str | int) -> str:
        """Prints where a block lies within its axis, or nothing if it has no masked tail."""
        most = block if isinstance(block, int) else max(int(sizes[block]) for sizes, _ in self.configs)
        if length % most == ZERO:
            return ""
        inside = f"({positions} < {print_index(length)})"
        if length.constant is None and length.fixed is not None and length.fixed % SMALLEST == 0:
            return f"({inside} | ({self.factor(length)} % {block} == 0))"  # The compiler folds this away.
        return inside

    def axis(self, var: Var, positions: str, block: str | int, mask: str) -> None:
        """Defines a variable, and its mask if it has a masked tail."""
        self.line(f"{var.name} = {positions}")
        inside = self.in_range(var.name, var.extent, block)
        self.masks[var] = mask if inside else ""
        if inside:
            self.line(f"{mask} = {inside[1:-1]}")

    def block_of(self, node: Expr, axes: Sequence[Var], shape: str, masks: Sequence[str]) -> str:
        """Prints the load of an operand's block, in its own dtype. The masked tail is zero, which adds nothing."""
        pointers = self.pointer(node.attr.name, node.indices[0])
        if not set(axes) <= node.vars:
            pointers += f" + tl.zeros({shape}, INDEX)"
        mask = " & ".join(filter(None, masks))
        return f"tl.load({pointers}, mask={mask}, other=0.0)" if mask else f"tl.load({pointers})"

    def epilogue(self) -> None:
        for store in self.nest.stores:
            self.store(store, self.tensor(store.value).text, store.offset.vars)

    @staticmethod
    def factor(length: Index) -> str:
        text = print_index(length)
        return f"({text})" if " " in text else text
