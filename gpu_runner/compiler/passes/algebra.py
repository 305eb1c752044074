"""Takes a sum, a mean or an average pool before the matmul or convolution that feeds it, where that is cheaper.

All three are linear, so over the reals they commute with reshapes, permutes and other sums, with a factor that is the
same for all their terms, and with addition. In a matmul or a convolution, each axis of the result comes from one
operand, and a sum along it becomes a sum of that operand.

An infinity needs a correction. Multiplied by factors of both signs, or by a zero, and then summed, it gives NaN; but
multiplied by their sum it stays infinite. So a rewrite adds `excess * agreement`. The excess is 0 for a finite value
and the value itself otherwise. The agreement is the sign that all the summed factors share, or else 0.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from gpu_runner.compiler.ir.expr import FLOAT_MAX
from gpu_runner.compiler.ir.index import ONE, Index, Sym, of, print_index, product
from gpu_runner.compiler.lowering.lower import parse_size
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of, tensors_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.rewriting import NotApplicableError, Rewriter, as_argument
from gpu_runner.compiler.passes.sums import (
    Axis,
    Part,
    Sums,
    counts_of,
    is_kept,
    is_summed,
    only,
    reshaped,
    size_of,
    terms_of,
)

MOST_TAPS = 11
MOST_DEPTH = 48
"""A sum is moved past at most this many operators, which bounds the recursion."""
STORED = 16
"""Writing an element and reading it back takes about as long as this many multiply-adds."""
_POOLS = {"avg_pool2d": 2, "avg_pool3d": 3, "_adaptive_avg_pool2d": 2, "_adaptive_avg_pool3d": 3}
_RESHAPES = ("view", "squeeze", "unsqueeze", "clone", "alias", "expand")
_MATMULS = ("mm", "bmm", "addmm")
_FREE = (*_RESHAPES, "permute", "slice", "unfold", "cat", "constant_pad_nd", "full")


def simplified(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    return _Linearity.everywhere(graph)


class _Operand(NamedTuple):
    """One side of a matmul or a convolution, after any sums that it takes over."""

    total: Value
    agreement: Value | None = None


class _Linearity(Rewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.symbols = {s.name: of(Sym(s.name, s.example)) for s in graph.symbols}
        self.passed: list[Node] = []
        """The nodes that the rewrite in hand makes needless."""

    def rewritten(self, node: Node) -> tuple[Value, str]:
        if (name := op_of(node)) not in ("sum", "mean", *_POOLS):
            raise NotApplicableError
        self.passed = [node]
        x = self._value(node.args["self"])
        sums = self._windows(node, x) if name in _POOLS else self._reduced(node, x)
        if all(map(is_kept, sums)):
            raise NotApplicableError
        total = self._commuted(x, sums, 0)
        if name != "sum":
            total = self._scaled("div", total, node.args.get("divisor_override") or _argument(terms_of(sums)))
        if self._cost(self.made) >= self._cost(self.passed):
            raise NotApplicableError
        through = "convolution" if "convolution" in map(op_of, self.passed) else "product"
        return (
            total,
            f"{'an average pool' if name in _POOLS else f'a {name}'}{self.place} is taken before the {through}",
        )

    def _reduced(self, node: Node, x: Value) -> Sums:
        shape = self._shape(x)
        dims = {dim % len(shape) for dim in node.args.get("dim") or range(len(shape))} if shape else set()
        return only(shape, {dim: (Part.summed(shape[dim]),) for dim in dims})

    def _windows(self, pool: Node, x: Value) -> Sums:
        """Describes a pool whose windows are all whole and alike."""
        assert pool.results[0]
        args, rank, shape, counts = pool.args, _POOLS[op_of(pool)], self._shape(x), self._shape(pool.results[0])
        dims = range(len(shape) - rank, len(shape))
        if "kernel_size" in args:
            windows = per_axis(args["kernel_size"], rank)
            steps, is_even = per_axis(args["stride"] or windows, rank), not (any(args["padding"]) or args["ceil_mode"])
        else:
            windows = steps = [(shape[dim] // counts[dim]).constant or 0 for dim in dims]
            is_even = all(counts[dim] * window == shape[dim] for dim, window in zip(dims, windows, strict=True))
        if not (is_even and all(isinstance(n, int) for n in (*windows, *steps))):
            raise NotApplicableError
        axes: dict[int, Axis] = {}
        for dim, window, step in zip(dims, windows, steps, strict=True):
            part = Part(shape[dim], counts[dim], of(window), step)
            axes[dim] = (Part.summed(part.size) if part.window == part.size else part,)
        return only(shape, axes)

    def _cost(self, nodes: Sequence[Node]) -> int:
        """Estimates the time of some nodes, in multiply-adds. It leaves out reading their inputs."""
        made = {node.results[0].name: node for node in nodes if node.results[0]}

        def is_computed(name: str) -> bool:
            return name in made and (op_of(made[name]) not in _FREE or any(map(is_computed, tensors_of(made[name]))))

        cost = 0
        for node in nodes:
            name, args, result = op_of(node), node.args, node.results[0]
            assert result
            if name in (*_MATMULS, "convolution"):
                if name == "convolution":
                    places = self._value(args["input"]) if args["transposed"] else result
                    cost += self._count(places.shape) * self._count(self._value(args["weight"]).shape[1:])
                else:
                    cost += self._count(result.shape) * self._count(self._value(args["mat2"]).shape[-2:-1])
                stored = [result, *(self.values[own] for own in tensors_of(node) if is_computed(own))]
                cost += STORED * sum(self._count(value.shape) for value in stored)
            elif name not in _FREE:
                cost += self._count((self._value(args["self"]) if name in ("sum", "mean", *_POOLS) else result).shape)
        return cost

    # The rules. Each returns the sums of its node's result, in the shape `counts_of(sums)`, without that result.

    def _commuted(self, x: Value, sums: Sums, depth: int) -> Value:
        node = self._producer(x)
        name = op_of(node)
        if depth > MOST_DEPTH or not node.op.startswith("aten."):
            raise NotApplicableError
        self.passed.append(node)
        if name == "convolution":
            return self._convolution(node, x, sums)
        if name in _MATMULS:
            return self._matmul(node, sums)
        if name in ("add", "sub"):
            return self._addition(node, x, sums, depth + 1)
        if name in ("mul", "div"):
            return self._scaling(node, x, sums, depth + 1)
        if name not in (*_RESHAPES, "permute", "neg", "sum", "mean"):
            raise NotApplicableError
        source = self._value(node.args["self"])
        if name == "neg":
            return self._scaled("mul", self._commuted(source, sums, depth + 1), -1)
        if name == "permute":
            order = [dim % len(sums) for dim in node.args["dims"]]
            total = self._commuted(source, tuple(sums[order.index(dim)] for dim in range(len(sums))), depth + 1)
            return self._emit("permute", _sizes(counts_of(sums)), self=total, dims=order)
        inner = self._reduced(node, source) if name in ("sum", "mean") else only(self._shape(source), {})
        if product(counts_of(inner)) != product(self._shape(x)):  # An `expand` that repeats something.
            raise NotApplicableError
        outer = reshaped(sums, counts_of(inner))
        total = self._commuted(
            source, tuple(b if is_kept(a) else a for a, b in zip(inner, outer, strict=True)), depth + 1
        )
        total = self._view(total, _sizes(counts_of(sums)))
        return self._scaled("div", total, _argument(terms_of(inner))) if name == "mean" else total

    def _addition(self, node: Node, x: Value, sums: Sums, depth: int) -> Value:
        """Each side is summed by itself. One at least must lead to a matmul or a convolution."""
        sides = {key: self._attempt(node.args[key], x, sums, depth) for key in ("self", "other")}
        if not any(sides.values()):
            raise NotApplicableError
        totals = {key: total or self._broadcast_total(node.args[key], sums) for key, total in sides.items()}
        return self._emit(op_of(node), _sizes(counts_of(sums)), **totals, alpha=node.args.get("alpha", 1))

    def _scaling(self, node: Node, x: Value, sums: Sums, depth: int) -> Value:
        """A factor goes outside a sum if it is the same for all the terms."""
        if node.args.get("rounding_mode"):
            raise NotApplicableError
        for own, other in [("self", "other"), ("other", "self")][: 1 if op_of(node) == "div" else 2]:
            factor = node.args[other]
            shape = _padded(self._value(factor).shape if is_tensor(factor) else (), len(sums))
            is_uniform = all(size == 1 or is_kept(axis) for size, axis in zip(shape, sums, strict=True))
            if is_uniform and (total := self._attempt(node.args[own], x, sums, depth)):
                return self._emit(op_of(node), total.shape, self=total, other=factor)
        raise NotApplicableError

    def _attempt(self, given: Any, x: Value, sums: Sums, depth: int) -> Value | None:
        """Moves the sums into one argument of the pointwise operator that makes `x`, or leaves no trace."""
        made, passed = len(self.made), len(self.passed)
        try:
            if is_tensor(given) and self._shape(inner := self._value(given)) == self._shape(x):
                return self._commuted(inner, sums, depth)
        except NotApplicableError:
            del self.made[made:], self.passed[passed:]
        return None

    def _matmul(self, node: Node, sums: Sums) -> Value:
        args, (*batch, rows, columns) = node.args, sums
        left, right = self._value(args.get("mat1") or args["self"]), self._value(args["mat2"])
        if batch and (shared := self._unexpanded(right)):  # The batch is then only more rows.
            batch, rows, right = [], (*batch[0], *rows), self._view(shared, right.shape[1:])
            left = self._view(left, (*_sizes([size_of(rows)]), left.shape[-1]))
        if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1 or (is_kept(rows) and is_kept(columns)):
            raise NotApplicableError
        sides = self._operand(left, {len(batch): rows}), self._operand(right, {len(batch) + 1: columns})
        shape = (*left.shape[:-2], *_sizes(counts_of((rows, columns))))

        def outer(a: Value, b: Value) -> Value:
            terms = (*a.shape, b.shape[-1])
            a, b = self._view(a, (*a.shape, 1)), self._view(b, (*b.shape[:-2], 1, *b.shape[-2:]))
            return self._emit("mul", terms, self=a, other=b)

        if 1 in shape[-2:]:  # One side is now a vector, so the rest is a plain reduction, which fuses.
            total = self._view(self._sum(self._bilinear(outer, *sides), [len(shape) - 1]), shape)
        else:
            total = self._bilinear(lambda a, b: self._emit("bmm" if batch else "mm", shape, self=a, mat2=b), *sides)
        total = self._view(
            self._total(total, only(self._shape(total), dict(enumerate(batch)))), _sizes(counts_of(sums))
        )
        return self._plus(total, self._broadcast_total(args["self"], sums)) if "mat1" in args else total

    def _unexpanded(self, matrices: Value) -> Value | None:
        """Returns the one matrix that a batch repeats, as a linear layer's weight is for a transposed input."""
        source = matrices
        while (node := self.producers.get(source.name)) and op_of(node) in _RESHAPES:
            if (source := self._value(node.args["self"])).shape[-2:] != matrices.shape[-2:]:
                break
            if all(size == 1 for size in source.shape[:-2]):
                return source
        return None

    def _convolution(self, node: Node, x: Value, sums: Sums) -> Value:
        image, weight, rank = self._value(node.args["input"]), self._value(node.args["weight"]), len(sums) - 2
        settings = {key: per_axis(node.args[key], rank) for key in ("stride", "padding", "dilation", "output_padding")}
        is_transposed = node.args["transposed"]
        if node.args["groups"] != 1 and not is_kept(sums[1]):
            raise NotApplicableError
        of_image, of_weight, margins = {0: sums[0]}, {int(is_transposed): sums[1]}, [0] * rank
        by_tap: list[int] = []
        for k, axis in enumerate(sums[2:]):
            taps, stride, dilation = self._shape(weight)[k + 2], settings["stride"][k], settings["dilation"][k]
            if is_kept(axis):
                continue
            if (taps, stride, settings["padding"][k], settings["output_padding"][k]) == (ONE, 1, 0, 0):
                of_image[k + 2] = axis
            elif is_summed(axis):
                by_tap.append(k)
            elif len(axis) == stride == dilation == 1 and not is_transposed and axis[0].window.constant:
                # Pooling the weights makes the filter longer, but it is then applied at far fewer places.
                margins[k], settings["stride"][k] = axis[0].window.constant - 1, axis[0].step
                of_weight[k + 2] = (Part(taps + 2 * margins[k], taps + margins[k], axis[0].window),)
            else:
                raise NotApplicableError
        # Taking the signs under each tap too would double the work, for the sake of infinite weights alone.
        left = (
            _Operand(self._total(image, only(self._shape(image), of_image)))
            if by_tap
            else self._operand(image, of_image)
        )
        for k in by_tap:
            own = {key: values[k] for key, values in settings.items()} | {"transposed": is_transposed}
            left = _Operand(self._under_each_tap(left.total, k + 2, weight.shape[k + 2], x.shape[k + 2], own))
            settings["stride"][k], settings["dilation"][k], settings["output_padding"][k] = 1, 1, 0
            settings["padding"][k] = int(weight.shape[k + 2]) - 1 if is_transposed else 0

        def convolved(image: Value, weight: Value) -> Value:
            given = node.args | settings | {"input": image, "weight": weight, "bias": None}
            return self._emit("convolution", _sizes(counts_of(sums)), **given)

        total = self._bilinear(convolved, left, self._operand(weight, of_weight, margins))
        if not node.args["bias"]:
            return total
        bias = self._view(self._value(node.args["bias"]), (x.shape[1], *[1] * rank))
        return self._plus(total, self._broadcast_total({"tensor": bias.name}, sums))

    def _under_each_tap(self, image: Value, dim: int, taps: Size, out: Size, settings: dict[str, int]) -> Value:
        """Sums, along one axis, the inputs that each tap meets."""
        size, stride = image.shape[dim], settings["stride"]
        if not (isinstance(size, int) and isinstance(taps, int) and isinstance(out, int)) or taps > MOST_TAPS:
            raise NotApplicableError
        parts = []
        for tap in range(taps):
            reach = tap * settings["dilation"] - settings["padding"]
            if settings["transposed"]:
                met = range(max(-(reach // stride), 0), min((out - 1 - reach) // stride + 1, size))
            else:
                met = range(reach if reach >= 0 else reach % stride, min(reach + (out - 1) * stride + 1, size), stride)
            if not met:
                raise NotApplicableError
            shape = (*image.shape[:dim], len(met), *image.shape[dim + 1 :])
            window = self._emit("slice", shape, self=image, dim=dim, start=met.start, end=met.stop, step=met.step)
            parts.append(self._sum(window, [dim]))
        ordered = [{"tensor": part.name} for part in (parts[::-1] if settings["transposed"] else parts)]
        return self._emit("cat", (*image.shape[:dim], taps, *image.shape[dim + 1 :]), tensors=ordered, dim=dim)

    # What the rules build with.

    def _bilinear(self, multiply: Callable[[Value, Value], Value], left: _Operand, right: _Operand) -> Value:
        """Multiplies two summed operands, and corrects for each one's infinities."""
        terms = [multiply(left.total, right.total)]
        if right.agreement:
            terms.append(multiply(self._excess(left.total), right.agreement))
        if left.agreement:
            terms.append(multiply(left.agreement, self._excess(right.total)))
        return functools.reduce(self._plus, terms)

    def _excess(self, x: Value) -> Value:
        if (node := self.producers.get(x.name)) and op_of(node) == "permute":  # Storing it so would transpose it.
            return self._emit(
                "permute", x.shape, self=self._excess(self._value(node.args["self"])), dims=node.args["dims"]
            )
        finite = self._emit("clamp", x.shape, self=x, min=-FLOAT_MAX, max=FLOAT_MAX)
        return self._emit("sub", x.shape, self=x, other=finite, alpha=1)

    def _operand(self, x: Value, axes: dict[int, Axis], margins: Sequence[int] = ()) -> _Operand:
        """Sums `x` along `axes`, after padding both ends of its last axes with `margins` of zeros."""
        if all(map(is_kept, axes.values())):
            return _Operand(x)
        wide = [
            size + 2 * margin for size, margin in zip(self._shape(x), _padded(margins, len(x.shape), 0), strict=True)
        ]
        pad, sums = [margin for margin in reversed(margins) for _ in range(2)], only(wide, axes)

        def total(terms: Value) -> Value:
            padded = self._emit("constant_pad_nd", _sizes(wide), self=terms, pad=pad, value=0) if any(pad) else terms
            return self._total(padded, sums)

        signs, count = total(self._emit("sign", x.shape, self=x)), _argument(terms_of(sums))
        if any(pad):
            count = total(self._emit("full", x.shape, size=list(map(as_argument, x.shape)), fill_value=1))
        return _Operand(total(x), self._emit("div", signs.shape, self=signs, other=count, rounding_mode="trunc"))

    def _broadcast_total(self, given: Any, sums: Sums) -> Value:
        """Sums a number or a tensor as it would be broadcast. The result is still to be broadcast."""
        if not is_tensor(given):
            given = self._emit("full", (), size=[], fill_value=given)
        elif (given := self._value(given)).dtype != "float32":
            raise NotApplicableError
        shape = _padded(given.shape, len(sums))
        total = self._total(
            self._view(given, shape), tuple(() if n == 1 else a for n, a in zip(shape, sums, strict=True))
        )
        return self._scaled("mul", total, _argument(terms_of(a for n, a in zip(shape, sums, strict=True) if n == 1)))

    def _total(self, x: Value, sums: Sums) -> Value:
        """Takes the sums of `x` itself, with an axis for each part, and one more for each part's windows."""
        if all(map(is_kept, sums)):
            return x
        parts, dims = [part for axis in sums for part in axis], []
        x = self._view(x, _sizes(part.size for part in parts))
        for dim, part in enumerate(parts):
            if not (part.is_kept or part.is_summed):
                count, window = _sizes((part.results, part.window))
                dims.append(len(x.shape))
                shape = (*x.shape[:dim], count, *x.shape[dim + 1 :], window)
                x = self._emit("unfold", shape, self=x, dimension=dim, size=window, step=part.step)
            elif not part.is_kept:
                dims.append(dim)
        return self._view(self._sum(x, sorted(dims)), _sizes(counts_of(sums)))

    def _shape(self, x: Value) -> tuple[Index, ...]:
        return tuple(parse_size(size, self.symbols) for size in x.shape)

    def _count(self, shape: Iterable[Size]) -> int:
        return product(parse_size(size, self.symbols) for size in shape).example


def _sizes(shape: Iterable[Index]) -> tuple[Size, ...]:
    return tuple(print_index(size) if size.constant is None else size.constant for size in shape)


def _argument(size: Index) -> Any:
    return as_argument(*_sizes([size]))


def _padded(sizes: Sequence[Any], rank: int, fill: int = 1) -> tuple[Any, ...]:
    return (*[fill] * (rank - len(sizes)), *sizes)
