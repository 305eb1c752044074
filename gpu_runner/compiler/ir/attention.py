"""The template kernels for attention: one that holds whole rows of scores for a CPU, and flash attention for a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_runner.compiler.ir.expr import Expr, rewrite, walk
from gpu_runner.compiler.ir.index import Index, Var, of, print_index
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.ir.templates import Matmul, Template, View


@dataclass(frozen=True)
class Attention(Template):
    """Two matmuls: the left operand of the second is the first, `scores`, with each row put through `weighing`."""

    scores: Matmul
    weighing: Nest
    """The nest between them, usually a softmax. It reads one row of `scores` and writes one of `weights`."""
    right: View

    @property
    def operands(self) -> tuple[View, ...]:
        return (*self.scores.operands, self.right, *(View.of(b) for b in self.weighing.reads if b.name != "scores"))

    @property
    def sizes(self) -> tuple[Index, ...]:
        return tuple(map(of, self.weighing.symbols))

    @property
    def depth(self) -> int:
        length, width = (n.example for n in self.right.shape[1:])
        return length + length * self.scores.depth // width

    def __str__(self) -> str:
        return f"two matmuls, whose {print_index(self.right.shape[1])} scores to a row never reach memory"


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

    def __str__(self) -> str:
        parts = f", in {print_index(self.part.extent)} parts" if self.part else ""
        return f"flash attention over {print_index(self.place.extent)} keys{parts}"
