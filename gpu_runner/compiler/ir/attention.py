"""The template kernel for attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_runner.compiler.ir.expr import Expr, rewrite, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Var, of, print_index
from gpu_runner.compiler.ir.templates import Template, View


@dataclass(frozen=True)
class FlashAttention(Template):
    """`softmax(logit * factor) @ value`, taken a block of keys at a time with a running max and sum.

    Its nest's variables are the matrix, the row and the column. The expressions range over those, the `place` of a key
    and the `channel` that a score is summed over.
    """

    query: Expr
    key: Expr
    value: Expr
    """The key and the value are plain loads, so that their blocks can go straight to the tensor cores."""
    logit: Expr
    """A pointwise function of `score`, with the masks in it."""
    score: Expr
    factor: float
    place: Var
    channel: Var
    width: Index
    """The length of a value."""
    dtypes: tuple[str, str]
    """The dtypes of the first matmul's operands and of the second's."""
    is_safe: bool
    """Whether a row with every key masked gives zeros, and not NaN."""
    is_causal: bool = False
    """Whether it stands for PyTorch's fused causal kernel. The mask is in `logit` all the same."""
    part: Var | None = None
    """If set, the keys are split into this many parts. The nest then stores each part's max, sum and weighted sum."""
    is_rival: bool = False

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk([self.query, self.key, self.value, self.logit])

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(map(View.of, dict.fromkeys(node.attr for node in self.nodes if node.op == "load")))

    @property
    def sizes(self) -> tuple[Index, ...]:
        return self.place.extent, self.channel.extent, *(index for node in self.nodes for index in node.indices)

    @property
    def depth(self) -> int:
        length = self.place.extent.example
        return length + length * self.channel.extent.example // self.width.example

    def moved(self, values: Mapping[Var, Index]) -> FlashAttention:
        """Replaces variables in every expression."""
        query, key, value, logit, score = rewrite([self.query, self.key, self.value, self.logit, self.score], values)
        return replace(self, query=query, key=key, value=value, logit=logit, score=score)

    def group(self, matrix: Var) -> Index:
        """Returns how many neighbouring matrices share their keys and values."""
        atoms = [atom for shared in (self.key, self.value) for atom in shared.indices[0].atoms()]
        sizes = [matrix.extent, *(atom.den for atom in atoms if isinstance(atom, Div) and atom.num.vars == {matrix})]
        for size in sorted(sizes, key=lambda size: -size.example):
            if size != ONE and matrix.extent % size == ZERO:
                shared, member = Var(matrix.name, matrix.extent // size), Var("member", size)
                split = {matrix: (ZERO if shared.extent == ONE else of(shared)) * size + of(member)}
                if all(member not in load.vars for load in rewrite([self.key, self.value], split)):
                    return size
        return ONE

    def __str__(self) -> str:
        parts = f", in {print_index(self.part.extent)} parts" if self.part else ""
        return f"flash attention over {print_index(self.place.extent)} keys{parts}"
