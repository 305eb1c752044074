"""Works out the sizes for which an exported layer's graph is valid."""

import math
import operator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from agent_runtime.errors import NoKernelError

LONGEST = 512
BATCH, LENGTH = "batch", "length"
Size = int | str | None
"""A number, `BATCH` or `LENGTH`; or None for a size that makes no difference."""


class Sizes:
    """Each of export's symbols becomes the batch, the one length that may vary, or the example's number."""

    def __init__(
        self, given: list[Node], batched: list[bool], tensors: list[Tensor], varies: bool, least_batch: int
    ) -> None:
        places = [
            (size.node, node, tensor, axis, is_batched and axis == 0)
            for node, tensor, is_batched in zip(given, tensors, batched, strict=True)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        ]
        self.named: dict[Any, Size] = {}
        self.examples: dict[str, int] = {}
        self.ranges: dict[str, tuple[int, int | None]] = {}
        self.conditions: list[str] = []
        if not places:
            return
        if not all(size.expr.is_Symbol for size, *_ in places):
            raise NoKernelError("one of its sizes follows from another")
        known = places[0][0].shape_env
        facts = [guard.expr for guard in known.guards]
        facts += [check.expr for checks in known.deferred_runtime_asserts.values() for check in checks]
        facts = [known.replace(fact) for fact in facts]
        matter = {size.expr for size, node, *_ in places if node.users}.union(*(fact.free_symbols for fact in facts))
        inner = [t.shape[k] for _, node, t, k, is_batch in places if node.users and not is_batch and k + 1 < t.dim()]
        length = max(inner) if inner and varies else None
        for size, _, tensor, axis, is_batch in sorted(places, key=operator.itemgetter(4)):
            bounds, example = known.var_to_range[size.expr], tensor.shape[axis]
            name = LENGTH if example == length else None
            if is_batch:
                name = BATCH
            low, high = int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None
            if size.expr not in matter and (low, high) == (2, None):
                self.named[size.expr] = None
                continue
            self.named[size.expr] = name or example
            if name:
                widest = (least_batch, None) if is_batch else (2, max(LONGEST, 2 * example))
                least, most = self.ranges.get(name, widest)
                self.ranges[name] = max(least, low if low > 2 else 1), min(filter(None, (most, high)), default=None)
                self.examples[name] = example
        self._keep(facts)

    def _keep(self, facts: list[Any]) -> None:
        symbols = {name: sympy.Symbol(name, integer=True, positive=True) for name in self.ranges}
        meaning = {old: symbols.get(str(new)) or sympy.Integer(new) for old, new in self.named.items() if new}
        for fact in dict.fromkeys(fact.xreplace(meaning) for fact in facts):
            if not fact.free_symbols <= set(symbols.values()):
                raise NoKernelError("it depends on how its inputs are laid out")
            if fact is not sympy.true:
                self.conditions.append(PythonPrinter().doprint(fact))
        least, most = self.ranges.get(LENGTH, (0, 0))
        lengths = [{LENGTH: n} for n in range(least, (most or 0) + 1)] if LENGTH in self.ranges else [{}]
        code = compile(" and ".join(f"({c})" for c in self.conditions) or "True", "sizes", "eval")
        names = {"math": math, "torch": torch}
        if not all(eval(code, names, self.examples | sizes) for sizes in lengths):
            raise NoKernelError("it does not take every length")

    def of(self, node: Node) -> tuple[Size, ...]:
        sizes = [size.node.expr if isinstance(size, torch.SymInt) else size for size in node.meta["val"].shape]
        return tuple(self.named[size] if size in self.named else int(size) for size in sizes)
