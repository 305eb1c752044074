"""The template kernel for a linear layer into cross-entropy. `frontend/training/heads/operator.py` defines it."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import Index, print_index, product
from gpu_runner.compiler.ir.templates import Template, View

MATRICES = ("hidden", "weight", "logits", "upstream")
VECTORS = ("labels", "wanted", "bias", "class_weights", "on_label", "on_all")
RESULTS = ("picked", "spread", "d_hidden", "d_weight", "d_bias")


@dataclass(frozen=True, eq=False)
class LinearCrossEntropy(Template):
    """Its nest has no variables, and a store for each buffer that it fills."""

    given: Mapping[str, View]
    """Those of `MATRICES` and `VECTORS` that it has."""
    results: Mapping[str, Buffer]
    scale: float
    cap: float
    is_final: bool
    chunk: int = 0
    """On a CPU, the most rows that it takes at a time."""
    scratch: Buffer | None = None

    @property
    def operands(self) -> tuple[View, ...]:
        return tuple(self.given.values())

    @property
    def sizes(self) -> tuple[Index, ...]:
        """The rows, the width and the classes."""
        return *self.given["hidden"].shape, self.given["weight"].shape[0]

    @property
    def depth(self) -> int:
        matmuls = ("logits" not in self.given) + ("d_hidden" in self.results) + ("d_weight" in self.results)
        return matmuls * product(self.sizes).example

    def __str__(self) -> str:
        return f"a linear layer into cross-entropy over {print_index(self.sizes[2])} classes, in chunks of rows"
