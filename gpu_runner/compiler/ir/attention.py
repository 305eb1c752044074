"""The template kernel for attention, which holds a loop nest between its two matmuls."""

from dataclasses import dataclass

from gpu_runner.compiler.ir.index import Index, of, print_index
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
