"""How a graph is cut into loop nests and how those are walked. Nothing here names a DSL or a device."""

from collections.abc import Iterable
from typing import Literal

from agent_runtime.contracts.base import Contract

LARGE_PRODUCT = 500_000
SDPA = "scaled_dot_product_attention"
RIVALLED = (
    "a library call, unless the first call measures the kernel's own flash attention faster. With no GPU to measure "
    "on, the flash attention runs, so that is what emulation checks"
)
"""This is the reason given for a library call that the kernel may or may not make."""


class Splitting(Contract):
    """When a long reduction becomes two: partial results per chunk, then their combination."""

    chunk: int = 16384
    min_rows: int = 4
    """With fewer independent rows than this, a reduction longer than a chunk is split to fill the device."""
    max_length: int = 262144
    """A longer reduction is always split, which also keeps float32 sums accurate."""
    strided_chunk: int = 512
    """The chunk when neighbouring outputs, not neighbouring terms, are adjacent in memory."""


class Schedule(Contract):
    splitting: Splitting = Splitting()
    tile: int = 1024
    """Elements that one task handles at a time."""
    width: int = 2
    """Vectors that one thread has in flight."""
    resident: int = 16384
    """The longest row that is persistent: its values stay in place between inner loops, and are not recomputed."""
    streaming: bool = False
    """Write outputs past the cache."""
    products: bool = False
    """Compute matmuls and convolutions in the kernel, with the pointwise operators that follow them."""
    native_bfloat16: bool = False
    """The CPU multiplies bfloat16 natively, which only the library makes use of. So large ones stay with that."""
    flash: bool = True
    """Compute attention a block of keys at a time, and store no scores. A GPU's SDPA follows `sdpa` instead."""
    sdpa: Literal["library", "own", "faster"] = "library"
    """What runs `scaled_dot_product_attention` on a GPU. With `faster`, the kernel's first call times both."""
    only_tile: int | None = None
    """Gives a GPU's template kernels this one of their tiles, and no choice. Past the last, that one is halved."""
    winograd: bool = False
    algebra: bool = False
    """Take sums before the matmuls and convolutions that feed them."""
    prefetch: bool = False
    """Start loading the next row while working on this one."""
    holds: bool = False
    """Freeze the weights: keep what depends only on them from one call to the next."""
    autotune: bool = False
    """Leave the last choices to the kernel's first call, for hardware that could not be measured."""

    def __str__(self) -> str:
        extras = {"streaming stores": self.streaming, "own products": self.products, "autotuned": self.autotune}
        extras |= {"Winograd": self.winograd, "algebra": self.algebra, "prefetch": self.prefetch}
        extras |= {"no flash attention": not self.flash, "own SDPA": self.sdpa == "own"}
        extras |= {"own SDPA where it is faster": self.sdpa == "faster"}
        extras |= {f"template tile {self.only_tile}": self.only_tile is not None}
        return ", ".join([f"tile {self.tile}", f"width {self.width}", *(name for name, on in extras.items() if on)])


class Region(Contract):
    """What the planner and the designer know of one fused loop nest."""

    kind: Literal["pointwise", "rows", "columns", "scan"]
    rows: int
    length: int
    """The elements in the longest inner loop over one row, or 1 for a pointwise nest."""
    bytes_read: int
    bytes_written: int
    operations: int = 0
    """The count of scalar operations, in which a transcendental function counts as twenty."""
    multiply_adds: int = 0


class ExternOp(Contract):
    """An extern call: an operator that PyTorch still runs."""

    op: str
    line: int | None = None
    file: str | None = None
    """The file that has that line, if it is one that the problem imports."""
    library: bool
    """GEMM, convolution and SDPA go to the vendor's library by design; any other makes a kernel partial."""
    reason: str = ""
    operations: int = 0
    """About how many multiply-adds a library call does."""

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}" if self.file else f"line {self.line}"
        return self.op + (f" ({place})" if self.line else "")


class Partition(Contract):
    regions: tuple[Region, ...]
    delegated: tuple[ExternOp, ...]
    rewrites: tuple[str, ...] = ()
    trains: bool = False
    """Whether it holds a backward pass too."""

    @property
    def has_large_products(self) -> bool:
        """Returns whether the library has enough to do for a kernel of our own to gain on it."""
        return any(left.operations >= LARGE_PRODUCT for left in self.delegated)

    @property
    def has_sdpa(self) -> bool:
        return any(left.library and SDPA in left.op for left in self.delegated)

    @property
    def unsupported_ops(self) -> tuple[str, ...]:
        return tuple(left.op for left in self.delegated if not left.library)


def outcome_of(delegated: Iterable[ExternOp]) -> Literal["kernel", "partial"]:
    return "kernel" if all(op.library for op in delegated) else "partial"
