"""Template kernels, such as matmuls, which a nest computes itself with its stores as the epilogue."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from gpu_runner.compiler.ir.expr import BYTES, Buffer, Expr, load, make
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Var, ceil_div, of, print_index, product
from gpu_runner.compiler.ir.lazy import Point, Shape, offset
from gpu_runner.compiler.ir.names import Names

FACTORS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
"""The arguments that each matmul operator multiplies."""
LONGEST_DEPTH = 32768
"""One running sum of more float32 terms is too inaccurate. A CPU's matmul sums in blocks, and takes any depth."""
FEWEST_COLUMNS = 16
"""A narrower right factor is not packed, as its panel would be mostly padding."""
WIDEST_PANEL, PLANES, SPARE_FLOATS = 32, 4, 16 + 3072
"""runtime/matmul/packed.cpp pads the columns and the depth to these, and adds a header and gaps between the planes."""
SIBLING_ROLES = ("second", "third", "fourth", "fifth", "sixth")
"""What `result_of` calls the results of matmuls that share a nest with its own."""


def matmul_axes(shape: Shape) -> tuple[Var, ...]:
    """Returns the variables of a nest that computes a batch of matrices: the matrix, the row and the column."""
    return Var("matrix", product(shape[:-2])), Var("row", shape[-2]), Var("col", shape[-1])


def result_of(role: str, *point: Index) -> Expr:
    """Stands for something that a template kernel computes at this point, and holds in registers."""
    return make("result", "f32", indices=point, attr=role)


@dataclass(frozen=True)
class View:
    """A strided window on a buffer, which PyTorch can take without a copy."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    start: Index = ZERO

    @staticmethod
    def of(buffer: Buffer) -> View:
        return View(buffer, buffer.shape, buffer.strides)

    def element(self, point: Point) -> Expr:
        """Loads one element, broadcasting as PyTorch does."""
        own = (ZERO if n == ONE else i for i, n in zip(point[len(point) - len(self.shape) :], self.shape, strict=True))
        return load(self.buffer, self.start + offset(list(own), self.strides))

    def with_rank(self, rank: int, at: int = 0) -> View:
        """Inserts axes of length 1 at `at`."""
        added = rank - len(self.shape)
        shape, strides = (
            (*old[:at], *[new] * added, *old[at:]) for old, new in ((self.shape, ONE), (self.strides, ZERO))
        )
        return View(self.buffer, shape, strides, self.start)


class Template(ABC):
    """A computation that a backend prints from a pattern of its own, and not from formulas."""

    is_rival = False
    """Whether it runs only where it is measured faster than the library's call."""
    counts_its_bytes = False
    """Whether it may fill only the start of its buffer, whose first int64 then says how many bytes."""

    @property
    @abstractmethod
    def operands(self) -> tuple[View, ...]: ...

    @property
    def sizes(self) -> tuple[Index, ...]:
        """The sizes that it needs besides its operands'."""
        return ()

    @property
    def depth(self) -> int:
        """Multiply-adds at each point of its nest's outer variables."""
        return 0

    def frozen(self, fixed: Collection[Buffer], names: Names) -> tuple[Template, Sequence[tuple[Template, Buffer]]]:
        """Returns its form for when the `fixed` buffers are frozen, and the templates that prepare them for that form,
        each with the buffer that it fills."""
        return self, ()


@dataclass(frozen=True)
class Matmul(Template):
    """A batched matmul. Its nest's variables are the matrix, the row and the column."""

    left: View
    right: View
    packed: Buffer | None = None
    """The copy of `right` that a `Packing` made, if the weights are frozen."""
    terms: tuple[Term, ...] = ()
    """Further matmuls with the same rows and columns, such as a low-rank adapter's."""

    @property
    def operands(self) -> tuple[View, ...]:
        own = self.left, View.of(self.packed) if self.packed else self.right
        return *own, *(view for term in self.terms for view in term.matmul.operands)

    @property
    def depth(self) -> int:
        return self.left.shape[2].example + sum(term.matmul.depth for term in self.terms)

    @property
    def results(self) -> int:
        """How many sums its epilogue gets: the total, and then those of `SIBLING_ROLES`."""
        return 1 + max((term.result for term in self.terms), default=0)

    def frozen(self, fixed: Collection[Buffer], names: Names) -> tuple[Matmul, Sequence[tuple[Template, Buffer]]]:
        forms = [matmul._packed(fixed, names) for matmul in (self, *(term.matmul for term in self.terms))]
        terms = tuple(replace(term, matmul=matmul) for term, (matmul, _) in zip(self.terms, forms[1:], strict=True))
        return replace(forms[0][0], terms=terms), [each for _, made in forms for each in made]

    def _packed(self, fixed: Collection[Buffer], names: Names) -> tuple[Matmul, Sequence[tuple[Template, Buffer]]]:
        # Nothing here depends on the rows, so a model's graphs for prefill and for decoding share one copy.
        right, (_, depth, columns) = self.right, self.right.shape
        is_plain = all(n.constant is not None for n in (depth, columns, *right.strides[1:], right.start))
        is_shared = right.shape[0] == ONE or right.strides[0] == ZERO
        if not (right.buffer in fixed and is_plain and is_shared and columns.example >= FEWEST_COLUMNS):
            return self, ()
        padded = ceil_div(depth, PLANES) * PLANES * ceil_div(columns, WIDEST_PANEL) * WIDEST_PANEL
        floats = of(padded.example * BYTES[right.buffer.dtype] // 4 + SPARE_FLOATS)
        panels = Buffer(names.new(f"{right.buffer.name}_packed"), "float32", (floats,), (ONE,))
        first = replace(right, shape=(ONE, depth, columns), strides=(ZERO, *right.strides[1:]))
        return replace(self, packed=panels), [(Packing(first), panels)]

    def __str__(self) -> str:
        depths = [print_index(matmul.left.shape[2]) for matmul in (self, *(term.matmul for term in self.terms))]
        return f"matmuls over {', '.join(depths[:-1])} and {depths[-1]}" if self.terms else f"a matmul over {depths[0]}"


@dataclass(frozen=True)
class Term:
    """`scale` times a matmul, which is added to one of another matmul's results. Result 0 is that one's own total. A
    term that starts a later result has a scale of 1."""

    matmul: Matmul
    result: int = 0
    scale: float = 1


@dataclass(frozen=True)
class MatmulPair(Template):
    """Two matmuls that share an operand. The epilogue has the second as `result_of("second")`."""

    first: Matmul
    second: Matmul

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(dict.fromkeys((*self.first.operands, *self.second.operands)))

    @property
    def depth(self) -> int:
        return 2 * self.first.depth

    def __str__(self) -> str:
        return f"two matmuls over {print_index(self.first.left.shape[2])} that share an operand"


@dataclass(frozen=True)
class SiblingMatmuls(Template):
    """Matmuls of one left factor, which are equally wide. The epilogue has the later ones by `SIBLING_ROLES`."""

    matmuls: tuple[Matmul, ...]

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(dict.fromkeys(view for matmul in self.matmuls for view in matmul.operands))

    @property
    def depth(self) -> int:
        return sum(matmul.depth for matmul in self.matmuls)

    def frozen(self, fixed: Collection[Buffer], names: Names) -> tuple[Template, Sequence[tuple[Template, Buffer]]]:
        forms = [matmul.frozen(fixed, names) for matmul in self.matmuls]
        if not all(matmul.packed for matmul, _ in forms):
            return self, ()
        return SiblingMatmuls(tuple(matmul for matmul, _ in forms)), [each for _, made in forms for each in made]

    def __str__(self) -> str:
        return f"{len(self.matmuls)} matmuls over {print_index(self.matmuls[0].left.shape[2])} of one left factor"


@dataclass(frozen=True)
class MatmulRows(Template):
    """A matmul whose epilogue takes whole rows, as a norm does. Its nest's outer variables are the matrix and the row,
    and `result_of("row", column)` is an element of that row."""

    matmul: Matmul

    @property
    def operands(self) -> tuple[View, ...]:
        return self.matmul.operands

    @property
    def sizes(self) -> tuple[Index, ...]:
        return self.matmul.right.shape

    @property
    def depth(self) -> int:
        return self.matmul.depth * self.matmul.right.shape[2].example

    def frozen(self, fixed: Collection[Buffer], names: Names) -> tuple[Template, Sequence[tuple[Template, Buffer]]]:
        matmul, preparations = self.matmul.frozen(fixed, names)
        return MatmulRows(matmul), preparations

    def __str__(self) -> str:
        return f"whole rows of {self.matmul}"


@dataclass(frozen=True)
class Packing(Template):
    """A copy of a matmul's right operand, in the order in which the matmul reads it. It takes half its buffer if every
    element turns out to be exactly a bfloat16, or a float16."""

    counts_its_bytes = True

    right: View

    @property
    def operands(self) -> tuple[View, ...]:
        return (self.right,)

    def __str__(self) -> str:
        return f"{self.right.buffer.name}, cut into panels"
