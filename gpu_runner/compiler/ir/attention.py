"""The template kernels for attention and for its gradients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from gpu_runner.compiler.ir.expr import Expr, rewrite, walk
from gpu_runner.compiler.ir.index import ONE, ZERO, Div, Index, Var, of, print_index
from gpu_runner.compiler.ir.templates import Template, View, result_of

WIDEST_HEAD = 256
"""A block of wider heads does not fit in a GPU's registers, and on a CPU separate matmuls do as well."""
Role = Literal["query", "key", "value"]
STATISTICS = {"max": "float32", "inverse": "float32", "expected": "float32", "earliest": "int32", "end": "int32"}
"""What a GPU's first kernel for the gradients tells the second about each row: the largest logit, one over the
softmax's sum, the sum of `probability * d_probability`, and the range of the keys that count."""


@dataclass(frozen=True)
class Attention(Template):
    """The parts of `softmax(logit * factor) @ value`.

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

    @property
    def expressions(self) -> list[Expr | None]:
        return [self.query, self.key, self.value, self.logit]

    @cached_property
    def nodes(self) -> list[Expr]:
        return walk(filter(None, self.expressions))

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(map(View.of, dict.fromkeys(node.attr for node in self.nodes if node.op == "load")))

    @property
    def sizes(self) -> tuple[Index, ...]:
        return self.place.extent, self.channel.extent, *(index for node in self.nodes for index in node.indices)

    def group(self, matrix: Var) -> Index:
        """Returns how many neighbouring matrices share their keys and values."""
        atoms = [atom for shared in (self.key, self.value) for index in shared.indices for atom in index.atoms()]
        sizes = [matrix.extent, *(atom.den for atom in atoms if isinstance(atom, Div) and atom.num.vars == {matrix})]
        for size in sorted(sizes, key=lambda size: -size.example):
            if size != ONE and matrix.extent % size == ZERO:
                shared, member = Var(matrix.name, matrix.extent // size), Var("member", size)
                split = {matrix: (ZERO if shared.extent == ONE else of(shared)) * size + of(member)}
                if all(member not in load.vars for load in rewrite([self.key, self.value], split)):
                    return size
        return ONE


@dataclass(frozen=True)
class FlashAttention(Attention):
    """Attention, taken a block of keys at a time with a running max and sum."""

    is_causal: bool = False
    """Whether it stands for PyTorch's fused causal kernel. The mask is in `logit` all the same."""
    part: Var | None = None
    """If set, the keys are split into this many parts. The nest then stores each part's max, sum and weighted sum."""
    is_rival: bool = False
    dropout: Expr | None = None
    """What each weight is multiplied by after the softmax."""

    @property
    def expressions(self) -> list[Expr | None]:
        return [*super().expressions, self.dropout]

    @property
    def depth(self) -> int:
        length = self.place.extent.example
        return length + length * self.channel.extent.example // self.width.example

    def moved(self, values: Mapping[Var, Index]) -> FlashAttention:
        """Replaces variables in every expression."""
        query, key, value, logit, score = rewrite([self.query, self.key, self.value, self.logit, self.score], values)
        dropout = rewrite([self.dropout], values)[0] if self.dropout else None
        return replace(self, query=query, key=key, value=value, logit=logit, score=score, dropout=dropout)

    def __str__(self) -> str:
        parts = f", in {print_index(self.part.extent)} parts" if self.part else ""
        return f"flash attention over {print_index(self.place.extent)} keys{parts}"


class Gradient(NamedTuple):
    role: Role
    dtype: str
    """The dtype of its matmul's operands."""
    scale: float
    """The constant factor that was taken off one of them."""


@dataclass(frozen=True, kw_only=True)
class AttentionGradients(Attention):
    """The gradients of attention's queries, keys and values, for each matrix. It computes the softmax again.

    The second of `dtypes` is that of `upstream` and `value`, whose matmul gives each `d_weight`. The expressions for
    each score read `held` values, and each is linear in the one that its docstring names.
    """

    axes: tuple[Var, Var, Var]
    """The matrix, the row and the column."""
    query_row: Index
    """The row of the queries' gradient that this row is."""
    upstream: Expr
    """The gradient of attention's result."""
    weight: Expr
    """A function of `probability`, with any dropout in it."""
    d_probability: Expr | None
    """A function of `d_weight`. It and `d_score` are None if only the values need a gradient."""
    d_score: Expr | None
    """A function of `d_logit`, the softmax's gradient."""
    gradients: tuple[Gradient, ...]
    statistics: tuple[Expr, ...] = ()
    """In a GPU's second kernel, the loads of a row's `STATISTICS`."""

    @property
    def expressions(self) -> list[Expr | None]:
        return [*super().expressions, self.upstream, self.weight, self.d_probability, self.d_score, *self.statistics]

    def held(self, name: Literal["probability", "d_weight", "d_logit"]) -> Expr:
        return result_of(name, *self.score.indices)

    def axes_of(self, role: Role) -> tuple[Var, Var, Var]:
        matrix, row, column = self.axes
        return matrix, row if role == "query" else self.place, column if role == "value" else self.channel

    def result(self, role: Role) -> Expr:
        """Stands for an element of a gradient in the nest's stores."""
        return result_of(role, *map(of, self.axes_of(role)))

    @property
    def depth(self) -> int:
        length, channels, width = self.place.extent.example, self.channel.extent.example, self.width.example
        lengths = [
            channels,
            width * bool(self.d_score),
            *(self.axes_of(g.role)[2].extent.example for g in self.gradients),
        ]
        return length * sum(lengths) // width

    def __str__(self) -> str:
        return f"the gradients of attention over {print_index(self.place.extent)} keys"
