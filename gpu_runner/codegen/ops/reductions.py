"""Reductions, scans, and the normalisations built from them."""

import math
from functools import partial

from gpu_runner.codegen.expr import KINDS, Expr, apply, cast, position, where
from gpu_runner.codegen.index import ONE, ZERO, of, product
from gpu_runner.codegen.lazy import Lazy, Point, Reader, pointwise, reshape, view
from gpu_runner.codegen.ops import elementwise
from gpu_runner.codegen.ops.call import Call, Table, require
from gpu_runner.codegen.reduce import WIDE, count, exp_below

OPS = Table()


def _terms(call: Call) -> Lazy:
    """The input in the kind that the result is accumulated in."""
    kind = KINDS[call.dtype]
    require(kind != "bool", "arithmetic on bool")
    return call.x if call.x.kind == kind else elementwise.converted(call.x, WIDE[kind])


def _plain(op: str, call: Call) -> Lazy:
    return call.reducer.reduce(op, _terms(call), call.dims())


for _name, _op in {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}.items():
    OPS[_name] = partial(_plain, _op)


def _extreme(op: str, call: Call) -> tuple[Lazy, Lazy]:
    require(call.x.kind != "bool", "arithmetic on bool")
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
    """Eager takes these in float64, where no square of a float32 overflows."""
    require("correction" in call.args, "this overload")
    mean, spread, scale = call.reducer.moments(call.x, call.dims(), rescales=True)
    freedom = apply("max", count(call.x, call.dims()) - (1 if call["correction"] is None else call["correction"]), 0)
    return pointwise(lambda s, k: formula(s / freedom, k), spread, scale), mean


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


@OPS.register("_softmax")
def _softmax(call: Call) -> Lazy:
    # The sum is at least 1, so its reciprocal is safe and one division serves the row.
    return pointwise(
        lambda v, peak, s: exp_below(v, peak) * (1 / s), call.x, *call.reducer.exp_sum(call.x, call.dims())
    )


@OPS.register("_log_softmax")
def _log_softmax(call: Call) -> Lazy:
    return pointwise(lambda v, peak, s: v - peak - apply("log", s), call.x, *call.reducer.exp_sum(call.x, call.dims()))


def scan(op: str, terms: Lazy, dim: int, dtype: str) -> Lazy:
    if not terms.shape or terms.shape[dim] == ONE:
        return terms
    return Lazy(terms.shape, dtype, lambda read, at: read(terms, at), scan_dim=dim, scan_op=op)


def _running_extreme(op: str, call: Call) -> tuple[Lazy, Lazy]:
    """The position is the latest at which the extreme was met."""
    x, dim = _terms(call), call.dim()
    extremes = scan(op, x, dim, call.dtype)

    def place(read: Reader, at: Point) -> Expr:
        value = read(x, at)
        is_met = apply("eq", value, read(extremes, at)) | apply("ne", value, value)
        return where(is_met, position(at[dim] if at else ZERO), 0)

    return extremes, scan("max", Lazy(x.shape, "int64", place), dim, "int64")


for _op in ("sum", "prod"):
    OPS[f"cum{_op}"] = partial(lambda op, call: scan(op, _terms(call), call.dim(), call.dtype), _op)
for _op in ("max", "min"):
    OPS[f"cum{_op}"] = partial(_running_extreme, _op)


def _standardise(call: Call, x: Lazy, dims: list[int]) -> tuple[Lazy, Lazy, Lazy, Lazy]:
    """The normalised tensor, the mean, the reciprocal deviation and the sum of squared distances."""
    mean, spread, _ = call.reducer.moments(x, dims)
    scale = pointwise(lambda s: apply("rsqrt", s / count(x, dims) + call["eps"]), spread)
    return pointwise(lambda v, m, s: (v - m) * s, x, mean, scale), mean, scale, spread


def _per_channel(values: Lazy, rank: int) -> Lazy:
    return view(values, values.shape + (ONE,) * (rank - 2), lambda at: at[:1])


def _affine(call: Call, x: Lazy, per_channel: bool) -> Lazy:
    for name, op in (("weight", Expr.__mul__), ("bias", Expr.__add__)):
        if call[name] is not None:
            x = pointwise(op, x, _per_channel(call[name], len(x.shape)) if per_channel else call[name])
    return x


@OPS.register("native_layer_norm")
def _layer_norm(call: Call) -> tuple[Lazy, Lazy, Lazy]:
    rank = len(call.shape)
    x, mean, scale, _ = _standardise(call, call.x, list(range(rank - len(call["normalized_shape"]), rank)))
    return _affine(call, x, per_channel=False), mean, scale


@OPS.register("native_group_norm")
def _group_norm(call: Call) -> tuple[Lazy, Lazy, Lazy]:
    grouped = reshape(call.x, [call.shape[0], of(call["group"]), product(call.shape[1:]) // call["group"]])
    x, mean, scale, _ = _standardise(call, grouped, [2])
    return _affine(call, reshape(x, call.shape), per_channel=True), mean, scale


@OPS.register("_native_batch_norm_legit_no_training")
def _batch_norm_inference(call: Call) -> list[Lazy]:
    mean, variance = (_per_channel(call[name], len(call.shape)) for name in ("running_mean", "running_var"))
    x = pointwise(lambda v, m, s: (v - m) * apply("rsqrt", s + call["eps"]), call.x, mean, variance)
    return [_affine(call, x, per_channel=True)]


@OPS.register("_native_batch_norm_legit", "_native_batch_norm_legit_functional")
def _batch_norm_training(call: Call) -> list[Lazy]:
    require(call["training"], "this mode")
    dims = [d for d in range(len(call.shape)) if d != 1]
    x, mean, scale, spread = _standardise(call, call.x, dims)
    results = [_affine(call, x, per_channel=True), mean, scale]
    if call["running_mean"] is not None:
        unbiased = pointwise(lambda s: s / (count(call.x, dims) - 1), spread)
        for old, new in ((call["running_mean"], mean), (call["running_var"], unbiased)):
            rate = call["momentum"]
            results.append(pointwise(partial(_blend, rate), old, reshape(new, old.shape)))
    return results


def _blend(rate: float, old: Expr, new: Expr) -> Expr:
    return old * (1 - rate) + new * rate
