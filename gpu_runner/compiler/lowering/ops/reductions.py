"""Reductions and scans."""

import math
from functools import partial, reduce

from gpu_runner.compiler.ir.expr import KINDS, Expr, all_hold, apply, cast, exp, position, where
from gpu_runner.compiler.ir.index import ONE, ZERO, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, pointwise
from gpu_runner.compiler.lowering.ops import elementwise
from gpu_runner.compiler.lowering.ops.call import Call, Table, require
from gpu_runner.compiler.lowering.reduce import WIDE, count, exp_below

OPS = Table()
UNROLLED_DISTANCE, MOST_WITHOUT_MATMUL = 8, 25
"""Eager takes Euclidean distances by a matmul if either set has more points than the second, unless told not to."""


def _terms(call: Call) -> Lazy:
    """Converts the input to the kind that the result is accumulated in."""
    kind = KINDS[call.dtype]
    require(kind != "bool", "arithmetic on bool")
    return call.x if call.x.kind == kind else elementwise.converted(call.x, WIDE[kind])


def _plain(op: str, call: Call) -> Lazy:
    return call.reducer.reduce(op, _terms(call), call.dims())


OPS["sum"] = lambda call: call.reducer.sum(_terms(call), call.dims())
for _name, _op in {"prod": "prod", "amax": "max", "amin": "min"}.items():
    OPS[_name] = partial(_plain, _op)


def _extreme(op: str, call: Call) -> tuple[Lazy, Lazy]:
    if call.x.kind == "bool":
        best, places = call.reducer.arg_extreme(op, elementwise.converted(call.x, "int32"), call.dims())
        return elementwise.converted(best, "bool"), places
    return call.reducer.arg_extreme(op, call.x, call.dims())


def _max_or_min(op: str, call: Call) -> Lazy | tuple[Lazy, Lazy]:
    if call["other"] is not None:
        return elementwise.mapped(call, partial(apply, op), "self", "other")
    return _plain(op, call) if call["dim"] is None else _extreme(op, call)


for _op in ("max", "min"):
    OPS[_op] = partial(_max_or_min, _op)
    OPS[f"arg{_op}"] = partial(lambda op, call: _extreme(op, call)[1], _op)


@OPS.register("any")
def _any(call: Call) -> Lazy:
    flags = pointwise(lambda v: cast(cast(v, "bool"), "i32"), call.x, dtype="int32")
    dims = [] if call["dim"] == [] else call.dims()
    return elementwise.converted(call.reducer.reduce("max", flags, dims), call.dtype)


@OPS.register("mean")
def _mean(call: Call) -> Lazy:
    return call.reducer.mean(_terms(call), call.dims())


def _dispersion(formula: elementwise.Formula, call: Call) -> tuple[Lazy, Lazy]:
    """Lowers a variance or deviation. It scales the values, since eager uses float64, where no square overflows."""
    require("correction" in call.args, "this overload")
    mean, spread, scale = call.reducer.moments(call.x, call.dims(), magnifies=True)
    freedom = apply("max", count(call.x, call.dims()) - (1 if call["correction"] is None else call["correction"]), 0)
    return pointwise(lambda s, k: formula(s / freedom, k), spread, scale), _running_mean(call, mean)


def _running_mean(call: Call, mean: Lazy) -> Lazy:
    """Eager updates this mean term by term, so any term after an infinity turns it into NaN."""
    x, dims = call.x, call.dims()

    def spoils(read: Reader, at: Point) -> Expr:
        is_last = all_hold([at[d] + 1 - x.shape[d] for d in dims])
        return where(is_last, 0, read(x, at) * 0)

    return pointwise(Expr.__add__, mean, call.reducer.reduce("sum", Lazy(x.shape, "float32", spoils), dims))


OPS["var"] = OPS["var_mean"] = partial(_dispersion, lambda variance, scale: variance / scale / scale)
OPS["std"] = OPS["std_mean"] = partial(_dispersion, lambda variance, scale: apply("sqrt", variance) / scale)


@OPS.register("linalg_vector_norm")
def _norm(call: Call) -> Lazy:
    order = call["ord"]

    def over(op: str, term: elementwise.Formula) -> Lazy:
        return call.reducer.reduce(op, pointwise(term, call.x), call.dims())

    if order == 2:
        return pointwise(partial(apply, "sqrt"), over("sum", lambda v: v * v))
    if order == 0:
        return over("sum", lambda v: cast(cast(v, "bool"), "f32"))
    if op := {1: "sum", math.inf: "max", -math.inf: "min"}.get(order):
        return over(op, partial(apply, "abs"))
    return pointwise(lambda s: apply("pow", s, 1 / order), over("sum", lambda v: apply("pow", apply("abs", v), order)))


@OPS.register("_cdist_forward")
def _distances(call: Call) -> Lazy:
    """Lowers `cdist` as a sum over each pair's differences. Few coordinates are unrolled, so that pairs vectorise."""
    first, second, order, mode = call["x1"], call["x2"], call["p"], call["compute_mode"] or 0
    are_few = all((x.shape[-2].constant or math.inf) <= MOST_WITHOUT_MATMUL for x in (first, second))
    require(order == 1 or (order == 2 and (mode == 2 or (mode == 0 and are_few))), "this norm, or its matmul form")
    width = first.shape[-1]

    def term(read: Reader, at: Point) -> Expr:
        *batch, i, j, k = at
        difference = read.broadcast(first, (*batch, i, k)) - read.broadcast(second, (*batch, j, k))
        return apply("abs", difference) if order == 1 else difference * difference

    if (few := width.constant) and few <= UNROLLED_DISTANCE:
        sums = Lazy(
            call.shape, "float32", lambda read, at: reduce(Expr.__add__, [term(read, (*at, of(k))) for k in range(few)])
        )
    else:
        sums = call.reducer.reduce("sum", Lazy((*call.shape, width), "float32", term), [len(call.shape)])
    return sums if order == 1 else pointwise(partial(apply, "sqrt"), sums)


def _probability(value: Expr, top: Expr, total: Expr) -> Expr:
    # The sum is at least 1, so its reciprocal is safe and one division serves the row.
    return exp_below(value, top) * (1 / total)


def _log_probability(value: Expr, top: Expr, total: Expr) -> Expr:
    return value - top - apply("log", total)


@OPS.register("softmax_statistics")
def _softmax_statistics(call: Call) -> tuple[Lazy, Lazy]:
    return call.reducer.exp_sum(call.x, call.dims())


@OPS.register("softmax_given")
def _softmax_given(call: Call) -> Lazy:
    return pointwise(_log_probability if call["log"] else _probability, call.x, call["top"], call["total"])


def _softmax(formula: elementwise.Formula, call: Call) -> Lazy:
    return pointwise(formula, call.x, *call.reducer.exp_sum(call.x, call.dims()))


OPS["_softmax"], OPS["_log_softmax"] = partial(_softmax, _probability), partial(_softmax, _log_probability)


@OPS.register("_softmax_backward_data")
def _softmax_backward(call: Call) -> Lazy:
    grad, output = call["grad_output"], call["output"]
    total = call.reducer.reduce("sum", pointwise(Expr.__mul__, grad, output), call.dims())
    return pointwise(lambda g, y, s: y * (g - s), grad, output, total)


@OPS.register("_log_softmax_backward_data")
def _log_softmax_backward(call: Call) -> Lazy:
    grad = call["grad_output"]
    total = call.reducer.reduce("sum", grad, call.dims())
    return pointwise(lambda g, y, s: g - exp(y) * s, grad, call["output"], total)


def scan(op: str, terms: Lazy, dim: int, dtype: str) -> Lazy:
    """Returns the running `op` (sum, prod, max, min or logaddexp) along `dim`. A scan is always realized in memory."""
    if not terms.shape or terms.shape[dim] == ONE:
        return terms
    return Lazy(terms.shape, dtype, lambda read, at: read(terms, at), scan_dim=dim, scan_op=op)


def _running_extreme(op: str, call: Call) -> tuple[Lazy, Lazy]:
    """Lowers `cummax` or `cummin`, whose index is the latest position at which the extreme was met."""
    x, dim = _terms(call), call.dim()
    extremes, length = scan(op, x, dim, call.dtype), x.shape[dim].fixed if x.shape else 1
    dtype = "int32" if length is not None and length < 2**31 else "int64"  # A scan in 32 bits is much quicker.

    def place(read: Reader, at: Point) -> Expr:
        value = read(x, at)
        is_met = apply("eq", value, read(extremes, at)) | apply("ne", value, value)
        return where(is_met, position(at[dim] if at else ZERO, KINDS[dtype]), 0)

    return extremes, elementwise.converted(scan("max", Lazy(x.shape, dtype, place), dim, dtype), "int64")


for _op in ("sum", "prod"):
    OPS[f"cum{_op}"] = partial(lambda op, call: scan(op, _terms(call), call.dim(), call.dtype), _op)
for _op in ("max", "min"):
    OPS[f"cum{_op}"] = partial(_running_extreme, _op)
OPS["logcumsumexp"] = lambda call: scan("logaddexp", _terms(call), call.dim(), call.dtype)
