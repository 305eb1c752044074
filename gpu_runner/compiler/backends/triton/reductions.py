"""Prints the accumulators of a Triton kernel's reductions."""

from gpu_runner.compiler.backends.scopes import ATOM, Code, shortest
from gpu_runner.compiler.backends.triton.blocks import Over, TritonBlocks, alignment_of
from gpu_runner.compiler.backends.triton.tiling import ranked_width
from gpu_runner.compiler.backends.triton.values import TYPES
from gpu_runner.compiler.ir.expr import Expr, as_index
from gpu_runner.compiler.ir.online import choices_of, plain_term

STEPS = {
    "sum": "{} + {}",
    "prod": "{} * {}",
    "max": "_maximum({}, {})",
    "min": "_minimum({}, {})",
    "safe_max": "tl.maximum({}, {})",
    "safe_min": "tl.minimum({}, {})",
    "logaddexp": "_logaddexp({}, {})",
}
FOLDS = {
    "sum": "tl.sum({}, 1)",
    "prod": "tl.reduce({}, 1, _product)",
    "max": "tl.reduce({}, 1, _maximum)",
    "min": "tl.reduce({}, 1, _minimum)",
    "safe_max": "tl.max({}, 1)",
    "safe_min": "tl.min({}, 1)",
    "logaddexp": "tl.reduce({}, 1, _logaddexp)",
}
SCANS = {
    "sum": "tl.cumsum({}, 1)",
    "prod": "tl.cumprod({}, 1)",
    "max": "tl.associative_scan({}, 1, _maximum)",
    "min": "tl.associative_scan({}, 1, _minimum)",
    "logaddexp": "tl.associative_scan({}, 1, _logaddexp)",
}


def masked(kernel: TritonBlocks, node: Expr, over: Over, neutral: str) -> Code:
    """Prints a value over the whole block, with `neutral` in the masked tail."""
    term = kernel.tensor(node)
    if mask := kernel.mask(frozenset(over)):
        return Code(f"tl.where({mask}, {term.text}, {neutral})")
    return term if node.vars & set(over) else Code(f"tl.broadcast_to({term.text}, {kernel.shape(over)})")


class Accumulator:
    """One reduction. `start` comes before the loop over its row, `take` inside it, and `finish` after it."""

    def __init__(self, kernel: TritonBlocks, node: Expr, name: str) -> None:
        self.kernel, self.node, self.name, self.over = kernel, node, name, node.over
        self.is_looped, self.shape = kernel.is_looped(node.over), kernel.shape(node.over)

    def start(self) -> None:
        if self.is_looped:
            neutral = self.kernel.neutral(self.node.attr, self.node.kind)
            self.kernel.line(f"{self.name} = tl.full({self.shape}, {neutral}, {TYPES[self.node.kind]})")

    def take(self) -> None:
        kernel, node, name = self.kernel, self.node, self.name
        term, neutral = node.args[0], kernel.neutral(node.attr, node.kind)
        if self.is_looped and (node.attr, term.op, term.kind) == ("sum", "mul", "f32") and kernel.uses[term] == 1:
            factors = [masked(kernel, factor, self.over, neutral).text for factor in dict.fromkeys(term.args)]
            kernel.line(f"{name} = tl.fma({factors[0]}, {factors[-1]}, {name})")
        elif self.is_looped:
            neutral = 'float("-inf")' if node.attr == "safe_max" else neutral  # An online sum masks with this too.
            kernel.line(
                f"{name} = {STEPS[node.attr].format(name, masked(kernel, term, self.over, neutral).within(ATOM))}"
            )
        elif node.attr in ("safe_max", "safe_min"):  # It must be finite, even for a block that is masked whole.
            kernel.line(f"{name} = {STEPS[node.attr].format(self._folded(node.attr, term), neutral)}")
        else:
            kernel.line(f"{name} = {self._folded(node.attr, term)}")

    def finish(self) -> None:
        if self.is_looped:
            self.kernel.line(f"{self.name} = {FOLDS[self.node.attr].format(self.name)}[:, None]")
        self._take_edge(self.node.attr, self.node.args[0])

    def _folded(self, op: str, term: Expr) -> str:
        terms = masked(self.kernel, term, self.over, self.kernel.neutral(op, term.kind))
        return f"{FOLDS[op].format(terms.text)}[:, None]"

    def _take_edge(self, op: str, term: Expr) -> None:
        if self.over in self.kernel.peelings:
            with self.kernel.edge(self.over):
                self.kernel.line(f"{self.name} = {STEPS[op].format(self.name, self._folded(op, term))}")


class _ExpSum(Accumulator):
    """Online softmax: each thread keeps a sum of exponentials, and the base that they are taken from."""

    def start(self) -> None:
        kernel, found = self.kernel, alignment_of(self.kernel.nest, self.over)
        group = min(found.elements, 8, kernel.tiling.columns[self.over]) if found else 1
        shape = f"[{kernel.rows}, {kernel.widths[self.over]} // {group}]"
        kernel.line(f"{self.name}_base = tl.full({shape}, {kernel.neutral('safe_max', 'f32')}, tl.float32)")
        kernel.line(f"{self.name} = tl.zeros({shape}, tl.float32)")

    def take(self) -> None:
        x, state = self.node.args[0], f"{self.name}_base, {self.name}"
        term = masked(self.kernel, x, self.over, 'float("-inf")').text
        if not x.vars >= set(self.kernel.tiling.outer):
            term = f"tl.broadcast_to({term}, {self.shape})"
        self.kernel.line(f"{state} = _exp_sum_step({state}, {term})")

    def finish(self) -> None:
        name, top = self.name, self.kernel.tensor(self.node.args[1]).within(12)
        self.kernel.line(f"{name} = tl.sum({name} * tl.exp({name}_base - {top}), 1)[:, None]")
        self._take_edge("sum", plain_term(self.node))


class _Spread(Accumulator):
    """Welford's variance: each lane keeps its mean, and its squared distances from that under each possible scale.

    The values are halved first, so that the distance between two finite ones is finite.
    """

    @property
    def _scales(self) -> dict[str, float]:
        return {f"{self.name}_squares{k}": choice.attr for k, choice in enumerate(choices_of(self.node.args[2]))}

    def start(self) -> None:
        for name in (f"{self.name}_mean", *self._scales):
            self.kernel.line(f"{name} = tl.zeros({self.shape}, tl.float32)")

    def take(self) -> None:
        kernel, name = self.kernel, self.name
        step = f"{kernel.tensor(self.node.args[0]).within(12)} * 0.5 - {name}_mean"
        mask = kernel.mask(frozenset(self.over))
        kernel.line(f"{name}_step = " + (f"tl.where({mask}, {step}, 0.0)" if mask else step))
        kernel.line(f"{name}_share = 1.0 / tl.cast(start // {kernel.widths[self.over]} + 1, tl.float32)")
        kernel.line(f"{name}_mean = tl.fma({name}_step, {name}_share, {name}_mean)")
        for squares, scale in self._scales.items():
            twice = shortest(2 * scale)
            rest = f"{name}_step * ({twice} * (1.0 - {name}_share))"
            kernel.line(f"{squares} = tl.fma({name}_step * {twice}, {rest}, {squares})")

    def finish(self) -> None:
        kernel, name, width = self.kernel, self.name, self.kernel.widths[self.over]
        centre, scale = (kernel.tensor(arg).within(13) for arg in self.node.args[1:])
        (squares, _), *others = self._scales.items()
        for other, value in others:
            squares = f"tl.where({scale} == {shortest(value)}, {other}, {squares})"
        kernel.line(f"{name}_count = tl.cdiv({kernel.length(self.over)} - tl.arange(0, {width})[None, :], {width})")
        kernel.line(
            f"{name}_miss = tl.where({name}_count > 0, {name}_mean * (2.0 * {scale}) - {centre} * {scale}, 0.0)"
        )
        kernel.line(f"{name} = tl.sum({squares} + {name}_count * {name}_miss * {name}_miss, 1)[:, None]")
        self._take_edge("sum", plain_term(self.node))


class _Arg(Accumulator):
    """The position of a row's first max or min. Each lane keeps its best value so far, and where it met it."""

    def start(self) -> None:
        kernel, (x, best, _) = self.kernel, self.node.args
        kernel.line(f"{self.name}_best = tl.full({self.shape}, {kernel.neutral(best.attr, x.kind)}, {TYPES[x.kind]})")
        kernel.line(f"{self.name} = tl.full({self.shape}, {self._nowhere}, {TYPES[self.node.kind]})")

    def take(self) -> None:
        kernel, name, (x, best, place) = self.kernel, self.name, self.node.args
        kernel.line(f"{name}_term = {kernel.tensor(x).text}")
        # A NaN beats every number, and nothing beats a NaN.
        beats = f"~({name}_term {'<=' if best.attr == 'max' else '>='} {name}_best) & ({name}_best == {name}_best)"
        wins, mask = f"({name} == {self._nowhere}) | {beats}", kernel.mask(frozenset(self.over))
        kernel.line(f"{name}_wins = " + (f"{mask} & ({wins})" if mask else wins))
        kernel.line(f"{name}_best = tl.where({name}_wins, {name}_term, {name}_best)")
        kernel.line(f"{name} = tl.where({name}_wins, {kernel.tensor(place).text}, {name})")

    def finish(self) -> None:
        name, best = self.name, self.kernel.tensor(self.node.args[1]).text
        is_best = f"({name}_best == {best}) | ({name}_best != {name}_best)"
        self.kernel.line(f"{name} = tl.min(tl.where({is_best}, {name}, {self._nowhere}), 1)[:, None]")
        self._take_edge("min", plain_term(self.node))

    @property
    def _nowhere(self) -> str:
        return self.kernel.neutral("min", self.node.kind)


class _Top(Accumulator):
    """The largest keys of a persistent row, by a bitonic sort."""

    def start(self) -> None:
        assert not self.is_looped, "a GPU ranks only rows of a fixed length"

    def take(self) -> None:
        kernel, (high, low, count) = self.kernel, self.node.args
        key = f"{kernel.tensor(high).within(ATOM)}.to(tl.int64) << 32 | {kernel.tensor(low).within(ATOM)}.to(tl.int64)"
        if mask := kernel.mask(frozenset(self.over)):
            key = f"tl.where({mask}, {key}, tl.full([1, 1], -(2**63), tl.int64))"
        kernel.line(f"{self.name} = tl.broadcast_to({key}, {self.shape})")
        kernel.line(f"{self.name} = tl.topk({self.name}, {ranked_width(as_index(count))})")

    def finish(self) -> None:
        pass


def accumulator(kernel: TritonBlocks, node: Expr, name: str) -> Accumulator:
    return {"exp_sum": _ExpSum, "spread": _Spread, "arg": _Arg, "top": _Top}.get(node.attr, Accumulator)(
        kernel, node, name
    )
