"""Pointwise operators and tensor factories."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_runner.codegen.expr import KINDS, Expr, Kind, apply, cast, const, position, rounded, where
from gpu_runner.codegen.index import Index
from gpu_runner.codegen.lazy import Lazy, Point, Reader, pointwise
from gpu_runner.codegen.ops.call import Call, Table, require

OPS = Table()
RANKED: list[Kind] = ["bool", "i32", "i64", "f32"]
Formula = Callable[..., Expr]


def element(operand: Any, kind: Kind, read: Reader, at: Point, exact: bool = False) -> Expr:
    """A tensor's element, a dynamic size or a number, as `kind`. `exact` rounds half types as eager would."""
    if isinstance(operand, Lazy):
        value = read.broadcast(operand, at)
        return cast(rounded(value, operand.dtype) if exact else value, kind)
    return cast(position(operand), kind) if isinstance(operand, Index) else const(operand, kind)


def mapped(call: Call, formula: Formula, *names: str, kind: Kind | None = None, exact: bool = False) -> Lazy:
    operands, as_kind = [call[name] for name in names], kind or KINDS[call.dtype]
    return Lazy(
        call.shape, call.dtype, lambda read, at: formula(*(element(o, as_kind, read, at, exact) for o in operands))
    )


def exp(x: Expr) -> Expr:
    return apply("exp", x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2): one exp. Past 20 the ratio rounds to 1.
    e = exp(apply("min", x, 20.0))
    n = e * (e + 2)
    return x * (n / (n + 2))


def simple(name: str, formula: Formula, *operands: str, exact: bool = False) -> None:
    def lower(call: Call) -> Lazy:
        require(call.dtype != "bool", "arithmetic on bool")
        return mapped(call, formula, *(operands or ["self"]), exact=exact)

    OPS[name] = lower


for _name in ("neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "rsqrt"):
    simple(_name, partial(apply, _name))
for _name in ("floor", "ceil", "trunc"):
    simple(_name, partial(lambda op, x: apply(op, x) if x.kind == "f32" else x, _name), exact=True)
simple("relu", lambda x: apply("max", x, 0))
simple("sigmoid", sigmoid)
simple("silu", lambda x: x / (1 + exp(-x)))
simple("mish", mish)
simple("reciprocal", lambda x: 1 / x)
simple("exp2", lambda x: exp(x * math.log(2)))
simple("log2", lambda x: apply("log", x) * (1 / math.log(2)))
simple("log10", lambda x: apply("log", x) * (1 / math.log(10)))
simple("sign", lambda x: cast(x > 0, x.kind) - cast(x < 0, x.kind), exact=True)
simple("maximum", partial(apply, "max"), "self", "other")
simple("minimum", partial(apply, "min"), "self", "other")
simple("sub", lambda a, b, alpha: a - b * alpha, "self", "other", "alpha")
simple("leaky_relu", lambda x, slope: where(x > 0, x, x * slope), "self", "negative_slope")
simple("hardtanh", lambda x, low, high: apply("min", apply("max", x, low), high), "self", "min_val", "max_val")
simple(
    "elu",
    lambda x, alpha, scale, inner: where(x > 0, x, apply("expm1", x * inner) * alpha) * scale,
    *("self", "alpha", "scale", "input_scale"),
)


@OPS.register("add")
def _add(call: Call) -> Lazy:
    return mapped(call, lambda a, b, k: a | (b & k) if a.kind == "bool" else a + b * k, "self", "other", "alpha")


@OPS.register("mul")
def _mul(call: Call) -> Lazy:
    return mapped(call, lambda a, b: a & b if a.kind == "bool" else a * b, "self", "other")


@OPS.register("div")
def _div(call: Call) -> Lazy:
    require(call["rounding_mode"] is None, "division with rounding")
    return mapped(call, Expr.__truediv__, "self", "other")


@OPS.register("pow")
def _pow(call: Call) -> Lazy:
    power, is_float = call["exponent"], KINDS[call.dtype] == "f32"
    if isinstance(power, int | float) and power in range(-4, 9) and power and (is_float or power > 0):
        require(call.dtype != "bool", "arithmetic on bool")

        def repeated(x: Expr) -> Expr:
            result = math.prod([x] * (abs(int(power)) - 1), start=x)
            return result if power > 0 else 1 / result

        return mapped(call, repeated, "self")
    require(is_float, "integer powers")
    if power in (0.5, -0.5):
        return mapped(call, partial(apply, "sqrt" if power > 0 else "rsqrt"), "self")
    return mapped(call, partial(apply, "pow"), "self", "exponent")


@OPS.register("gelu")
def _gelu(call: Call) -> Lazy:
    if call["approximate"] == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which has no cancellation for negative u.
        k = -2 * math.sqrt(2 / math.pi)
        return mapped(call, lambda x: x / (1 + exp(x * (x * x * (k * 0.044715) + k))), "self")
    return mapped(call, lambda x: x * apply("ndtr", x), "self")


@OPS.register("clamp")
def _clamp(call: Call) -> Lazy:
    require(call.dtype != "bool", "arithmetic on bool")
    limits = [name for name in ("min", "max") if call[name] is not None]

    def formula(x: Expr, *values: Expr) -> Expr:
        for name, value in zip(limits, values, strict=True):
            x = apply("max" if name == "min" else "min", x, value)
        return x

    return mapped(call, formula, "self", *limits)


def _compare(op: str, call: Call) -> Lazy:
    x, other = call.x, call["other"]
    if isinstance(other, Lazy):
        kind = max(x.kind, other.kind, "i32", key=RANKED.index)
    else:
        kind = "f32" if isinstance(other, float) else max(x.kind, "i32", key=RANKED.index)
    # PyTorch compares in the promoted dtype, so a number or a 0-d tensor is first rounded to the other side's.
    floats = [t for t in (x, other) if isinstance(t, Lazy) and t.kind == "f32"]
    dtypes = {t.dtype for t in [t for t in floats if t.shape] or floats}
    common = dtypes.pop() if len(dtypes) == 1 else "float32"
    return mapped(
        call, lambda a, b: apply(op, rounded(a, common), rounded(b, common)), "self", "other", kind=kind, exact=True
    )


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    OPS[_name] = partial(_compare, _name)
for _name in ("and", "or", "xor"):
    OPS[f"logical_{_name}"] = OPS[f"bitwise_{_name}"] = partial(
        lambda op, call: mapped(call, partial(apply, op), "self", "other"), _name
    )
OPS["logical_not"] = OPS["bitwise_not"] = lambda call: mapped(call, partial(apply, "not"), "self")
OPS["isnan"] = lambda call: mapped(call, lambda x: apply("ne", x, x), "self", kind="f32")
OPS["isinf"] = lambda call: mapped(
    call, lambda x: apply("eq", apply("abs", x), math.inf), "self", kind="f32", exact=True
)


@OPS.register("where")
def _where(call: Call) -> Lazy:
    def formula(read: Reader, at: Point) -> Expr:
        yes, no = (element(call[name], KINDS[call.dtype], read, at) for name in ("self", "other"))
        return where(element(call["condition"], "bool", read, at), yes, no)

    return Lazy(call.shape, call.dtype, formula)


def converted(x: Lazy, dtype: str) -> Lazy:
    if x.dtype == dtype:
        return x
    if KINDS[dtype] != "f32":
        return pointwise(lambda v: cast(rounded(v, x.dtype), KINDS[dtype]), x, dtype=dtype)
    return pointwise(lambda v: rounded(cast(v, "f32"), dtype), x, dtype=dtype)


@OPS.register("_to_copy")
def _to_copy(call: Call) -> Lazy:
    return converted(call.x, call.dtype)


@OPS.register("copy")
def _copy(call: Call) -> Lazy:
    source = converted(call["src"], call.dtype)
    return Lazy(call.shape, call.dtype, lambda read, at: read.broadcast(source, at), is_view=True)


@OPS.register("full", "full_like", "scalar_tensor", "empty", "empty_strided", "empty_permuted")
def _fill(call: Call) -> Lazy:
    value, kind = call.args.get("fill_value", call.args.get("s", 0)), KINDS[call.dtype]
    return Lazy(
        call.shape, call.dtype, lambda read, at: rounded(element(value, kind, read, at), call.dtype), is_view=True
    )


@OPS.register("arange")
def _arange(call: Call) -> Lazy:
    start, step, kind = call["start"] or 0, call["step"] or 1, KINDS[call.dtype]
    if isinstance(start, float) or isinstance(step, float):
        require(kind == "f32", "a fractional range of integers")
        return Lazy(call.shape, call.dtype, lambda _, at: position(at[0], kind) * step + start)
    return Lazy(call.shape, call.dtype, lambda _, at: position(at[0] * step + start, kind), is_view=True)
