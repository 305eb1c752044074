"""Moves a sum, a mean or an average pool before the matmul or convolution that feeds it. That is exact over the reals.

An infinity needs a correction. Multiplied by factors of both signs, or by a zero, and then summed, it gives NaN; but
multiplied by their sum it stays infinite. So a rewrite adds `excess * agreement`. The excess is 0 for a finite value
and the value itself otherwise. The agreement is the sign that all the summed factors share, or else 0.
"""

import math
from collections.abc import Sequence
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from gpu_runner.compiler.ir.expr import FLOAT_MAX
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.rewriting import NotApplicableError, Rewriter, as_argument, without

MOST_TAPS = 11
_RESHAPES = ("view", "squeeze", "unsqueeze", "clone", "alias")


def simplified(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    return _Sums.everywhere(graph)


def _times(sizes: Sequence[Size]) -> Size:
    whole, symbolic = math.prod(n for n in sizes if isinstance(n, int)), [f"({n})" for n in sizes if isinstance(n, str)]
    return "*".join([str(whole), *symbolic]) if symbolic else whole


class _Sums(Rewriter):
    through = ""

    def rewritten(self, node: Node) -> tuple[Value, str]:
        if (name := op_of(node)) not in ("sum", "mean", "avg_pool2d", "avg_pool3d"):
            raise NotApplicableError
        x = self._value(node.args["self"])
        new = self._pooled(x, node) if "pool" in name else self._reduced(x, node)
        what = "an average pool" if "pool" in name else f"a {name}"
        return new, f"{what}{self.place} is taken before the {self.through}"

    def _reduced(self, x: Value, node: Node) -> Value:
        given = node.args.get("dim") or range(len(x.shape))
        dims = sorted(d for d in {d % max(len(x.shape), 1) for d in given} if x.shape and x.shape[d] != 1)
        if not dims or x.dtype != "float32":
            raise NotApplicableError
        total = self._summed(x, dims)
        count = as_argument(_times([x.shape[d] for d in dims]))
        return self._scaled("div", total, count) if op_of(node) == "mean" else total

    def _summed(self, x: Value, dims: list[int]) -> Value:
        """Sums `x` over `dims`, which stay with size 1, without computing `x` itself."""
        node = self._producer(x)
        name, args = op_of(node), node.args
        if name == "convolution":
            return self._convolution(x, args, dims)
        if name in ("mm", "bmm", "addmm") and dims[-1] >= len(x.shape) - 2:
            return self._matmul(x, args, dims)
        if name in _RESHAPES:
            source = self._value(args["self"])
            return self._view(self._summed(source, _corresponding(x.shape, source.shape, dims)), without(x.shape, dims))
        if name == "neg":
            return self._scaled("mul", self._summed(self._value(args["self"]), dims), -1)
        if name not in ("add", "sub", "mul", "div") or args.get("alpha", 1) != 1 or args.get("rounding_mode"):
            raise NotApplicableError
        orders = [("self", "other")] if name == "div" else [("self", "other"), ("other", "self")]
        summed_other = self._term if name in ("add", "sub") else self._factor
        for own, other in orders:
            if not is_tensor(args[own]) or (inner := self._value(args[own])).shape != x.shape:
                continue
            try:
                rest = summed_other(args[other], x, dims)
                sides = {own: self._summed(inner, dims), other: rest}
            except NotApplicableError:
                continue
            return self._emit(name, without(x.shape, dims), self=sides["self"], other=sides["other"], alpha=1)
        raise NotApplicableError

    def _factor(self, given: Any, x: Value, dims: list[int]) -> Any:
        """Checks that a factor is the same for all the terms of a sum, so that it can be taken outside."""
        if is_tensor(given) and any(_padded(self._value(given).shape, x)[d] != 1 for d in dims):
            raise NotApplicableError
        return given

    def _term(self, given: Any, x: Value, dims: list[int]) -> Value:
        """Sums what is added to `x`, as it would be broadcast."""
        if not is_tensor(given):
            given = self._emit("full", (), size=[], fill_value=given)
        elif (given := self._value(given)).dtype != "float32":
            raise NotApplicableError
        shape = _padded(given.shape, x)
        total = self._sum(self._view(given, shape), [d for d in dims if shape[d] != 1])
        return self._scaled("mul", total, as_argument(_times([x.shape[d] for d in dims if shape[d] == 1])))

    def _matmul(self, x: Value, args: dict[str, Any], dims: list[int]) -> Value:
        if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
            raise NotApplicableError
        self.through, last = "product", len(x.shape) - 1
        left, right = self._value(args.get("mat1") or args["self"]), self._value(args["mat2"])
        rows, columns = ([d for d in dims if d == axis] for axis in (last - 1, last))

        def outer(a: Value, b: Value) -> Value:
            terms = (*a.shape, b.shape[-1])
            a, b = self._view(a, (*a.shape, 1)), self._view(b, (*b.shape[:-2], 1, *b.shape[-2:]))
            return self._emit("mul", terms, self=a, other=b)

        # One side becomes a vector, so the rest is a plain reduction.
        left_sum, right_sum = self._sum(left, rows), self._sum(right, columns)
        terms = outer(left_sum, right_sum)
        if columns:
            terms = self._plus(terms, outer(self._excess(left_sum), self._agreement(right, columns)))
        if rows:
            terms = self._plus(terms, outer(self._agreement(left, rows), self._excess(right_sum)))
        summed = self._sum(terms, [*(d for d in dims if d < last - 1), last])
        total = self._view(summed, without(x.shape, dims))
        return self._plus(total, self._term(args["self"], x, dims)) if "mat1" in args else total

    def _excess(self, x: Value) -> Value:
        finite = self._emit("clamp", x.shape, self=x, min=-FLOAT_MAX, max=FLOAT_MAX)
        return self._emit("sub", x.shape, self=x, other=finite, alpha=1)

    def _agreement(self, x: Value, dims: list[int]) -> Value:
        signs = self._sum(self._emit("sign", x.shape, self=x), dims)
        return self._whole_part(signs, as_argument(_times([x.shape[d] for d in dims])))

    def _whole_part(self, x: Value, divisor: Any) -> Value:
        return self._emit("div", x.shape, self=x, other=divisor, rounding_mode="trunc")

    def _convolution(self, x: Value, args: dict[str, Any], dims: list[int]) -> Value:
        image, weight = self._value(args["input"]), self._value(args["weight"])
        args = _expanded(args, len(x.shape) - 2)
        if 1 in dims and args["groups"] != 1:
            raise NotApplicableError
        self.through = "convolution"
        image = self._sum(image, [0] if 0 in dims else [])
        channels = [int(args["transposed"])] if 1 in dims else []
        for dim in (d for d in dims if d > 1):
            image = self._under_each_tap(image, dim, weight.shape[dim], x.shape[dim], args)
            padding = int(weight.shape[dim]) - 1 if args["transposed"] else 0
            plain = {"stride": 1, "dilation": 1, "output_padding": 0, "padding": padding}
            args |= {key: [*args[key][: dim - 2], value, *args[key][dim - 1 :]] for key, value in plain.items()}

        def convolved(image: Value, weight: Value) -> Value:
            given = args | {"input": image, "weight": weight, "bias": None}
            return self._emit("convolution", without(x.shape, dims), **given)

        total = convolved(image, self._sum(weight, channels))
        if channels:
            total = self._plus(total, convolved(self._excess(image), self._agreement(weight, channels)))
        if not args["bias"]:
            return total
        bias = self._view(self._value(args["bias"]), (x.shape[1], *[1] * (len(x.shape) - 2)))
        return self._plus(total, self._term({"tensor": bias.name}, x, dims))

    def _under_each_tap(self, image: Value, dim: int, taps: Size, out: Size, args: dict[str, Any]) -> Value:
        """Sums, along one axis, the inputs that each tap meets."""
        size = image.shape[dim]
        stride, padding, dilation = (args[key][dim - 2] for key in ("stride", "padding", "dilation"))
        if not (isinstance(size, int) and isinstance(taps, int) and isinstance(out, int)):
            raise NotApplicableError
        if taps > min(MOST_TAPS, out // 2):
            raise NotApplicableError
        parts = []
        for tap in range(taps):
            reach = tap * dilation - padding
            if args["transposed"]:
                met = range(max(-(reach // stride), 0), min((out - 1 - reach) // stride + 1, size))
            else:
                met = range(reach if reach >= 0 else reach % stride, min(reach + (out - 1) * stride + 1, size), stride)
            if not met:
                raise NotApplicableError
            shape = (*image.shape[:dim], len(met), *image.shape[dim + 1 :])
            window = self._emit("slice", shape, self=image, dim=dim, start=met.start, end=met.stop, step=met.step)
            parts.append(self._sum(window, [dim]))
        ordered = [{"tensor": part.name} for part in (parts[::-1] if args["transposed"] else parts)]
        return self._emit("cat", (*image.shape[:dim], taps, *image.shape[dim + 1 :]), tensors=ordered, dim=dim)

    def _pooled(self, x: Value, pool: Node) -> Value:
        """Pools a convolution's weights and not its result. The window grows, but is applied at far fewer places."""
        node, rank, result = self._producer(x), len(x.shape) - 2, pool.results[0]
        if op_of(node) != "convolution" or node.args["transposed"] or op_of(pool) != f"avg_pool{rank}d" or not result:
            raise NotApplicableError
        args, weight = _expanded(node.args, rank), self._value(node.args["weight"])
        window = per_axis(pool.args["kernel_size"], rank)
        step = per_axis(pool.args["stride"] or window, rank)
        is_plain = {*args["stride"], *args["dilation"]} == {1} and all(isinstance(n, int) for n in weight.shape)
        if not is_plain or any(pool.args["padding"]) or pool.args["ceil_mode"] or pool.args["divisor_override"]:
            raise NotApplicableError
        taps = [int(n) + k - 1 for n, k in zip(weight.shape[2:], window, strict=True)]
        # The correction for infinities is a second convolution of the same size.
        if 2.5 * math.prod(taps) > math.prod(map(int, weight.shape[2:])) * math.prod(step):
            raise NotApplicableError
        self.through = "convolution"
        padded = (*weight.shape[:2], *(n + k - 1 for n, k in zip(taps, window, strict=True)))
        margins = [k - 1 for k in reversed(window) for _ in range(2)]

        def pooled(factors: Value, divisor: int | None) -> Value:
            wide = self._emit("constant_pad_nd", padded, self=factors, pad=margins, value=0)
            settings = pool.args | {"self": wide, "stride": [1] * rank, "divisor_override": divisor}
            return self._emit(op_of(pool), (*weight.shape[:2], *taps), **settings)

        signs = pooled(self._emit("sign", weight.shape, self=weight), 1)
        counts = pooled(self._emit("full", weight.shape, size=list(weight.shape), fill_value=1), 1)
        args |= {"stride": step}
        total = self._emit("convolution", result.shape, **args | {"weight": pooled(weight, None)})
        excess, agreement = self._excess(self._value(args["input"])), self._whole_part(signs, counts)
        correction = args | {"input": excess, "weight": agreement, "bias": None}
        return self._plus(total, self._emit("convolution", result.shape, **correction))


def _padded(shape: Sequence[Size], like: Value) -> tuple[Size, ...]:
    return (*[1] * (len(like.shape) - len(shape)), *shape)


def _expanded(args: dict[str, Any], rank: int) -> dict[str, Any]:
    return args | {key: per_axis(args[key], rank) for key in ("stride", "padding", "dilation", "output_padding")}


def _corresponding(shape: Sequence[Size], source: Sequence[Size], dims: list[int]) -> list[int]:
    """Finds the axes of `source` that hold `dims` of its reshape to `shape`, matching from the last."""
    own, theirs = ([d for d, n in enumerate(sizes) if n != 1] for sizes in (shape, source))
    found: list[int] = []
    while set(own) & set(dims):
        if not theirs:
            raise NotApplicableError
        ours, others = [own.pop()], [theirs.pop()]
        while (a := _times([shape[d] for d in ours])) != (b := _times([source[d] for d in others])):
            if not (isinstance(a, int) and isinstance(b, int) and (own if a < b else theirs)):
                raise NotApplicableError
            if a < b:
                ours.append(own.pop())
            else:
                others.append(theirs.pop())
        if set(ours) <= set(dims):
            found += others
        elif set(ours) & set(dims):
            raise NotApplicableError
    return sorted(found)
