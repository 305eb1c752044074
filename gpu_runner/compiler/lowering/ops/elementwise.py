"""Pointwise operators and tensor factories."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from gpu_runner.compiler.ir.expr import (
    BYTES,
    HALVES,
    KINDS,
    NARROW_INTEGERS,
    Expr,
    Kind,
    apply,
    cast,
    const,
    exact_quotient,
    position,
    rounded,
    where,
)
from gpu_runner.compiler.ir.index import Index, below, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, pointwise
from gpu_runner.compiler.lowering.ops import activations
from gpu_runner.compiler.lowering.ops.call import Call, Table, require

OPS = Table()
RANKED: list[Kind] = ["bool", "i32", "i64", "f32"]
Formula = Callable[..., Expr]


def element(operand: Any, kind: Kind, read: Reader, at: Point) -> Expr:
    """Reads a tensor's element, a dynamic size or a number, as `kind`."""
    if isinstance(operand, Lazy):
        return cast(read.broadcast(operand, at), kind)
    return cast(position(operand), kind) if isinstance(operand, Index) else const(operand, kind)


def mapped(call: Call, formula: Formula, *names: str, kind: Kind | None = None, rounds_numbers: bool = False) -> Lazy:
    """Applies `formula` to the named arguments, which first take the result's dtype, as in eager.

    Beside a half type, numbers and 0-d tensors stay in float32. `rounds_numbers` is for the operators whose CPU kernels
    round those too.
    """
    operands, as_kind = [call[name] for name in names], kind or KINDS[call.dtype]

    def is_converted(operand: Any) -> bool:
        if call.dtype not in HALVES:
            return call.dtype in NARROW_INTEGERS
        if isinstance(operand, Lazy) and (operand.shape or operand.dtype == call.dtype):
            return operand.dtype != call.dtype
        return rounds_numbers and call.device == "cpu" and (call.dtype == "float16" or call.is_observed)

    def value(read: Reader, at: Point) -> Expr:
        given = [(element(operand, as_kind, read, at), is_converted(operand)) for operand in operands]
        return formula(*(rounded(v, call.dtype) if converts else v for v, converts in given))

    return Lazy(call.shape, call.dtype, value)


def _digamma(x: Expr) -> Expr:
    """Reflects a negative `x`, climbs by six with the recurrence, and takes the asymptotic series there."""
    y = where(x < 0, 1 - x, x)
    r = 1 / (y + 6)
    series = apply("log", y + 6) - r * (0.5 + r * (1 / 12 - r * r * (1 / 120 - r * r * (1 / 252))))
    value = series - sum((1 / (y + k) for k in (4, 3, 2, 1)), start=1 / (y + 5)) - 1 / y
    fraction = x - apply("rint", x)
    reflected = where(apply("eq", fraction, 0), math.nan, value - math.pi / apply("tan", fraction * math.pi))
    return where(x < 0, reflected, value)


def _trigamma(x: Expr) -> Expr:
    """Digamma's derivative, by the same three steps."""
    y = where(x < 0.5, 1 - x, x)
    r = 1 / (y + 6)
    series = r * (1 + r * (0.5 + r * (1 / 6 - r * r * (1 / 30 - r * r * (1 / 42)))))
    value = sum((1 / ((y + k) * (y + k)) for k in (5, 4, 3, 2, 1)), start=series) + 1 / (y * y)
    sine = apply("sin", x * math.pi)
    return where(x < 0.5, math.pi**2 / (sine * sine) - value, value)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Interpolates from the nearer end, so that weights of 0 and 1 give the ends exactly."""
    is_near = apply("abs", weight) < 0.5
    return apply("fma", where(is_near, weight, weight - 1), end - start, where(is_near, start, end))


def _difference(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if alpha.attr == 1 else _scaled_sum(a, b, -alpha)


def _scaled_sum(a: Expr, b: Expr, alpha: Expr) -> Expr:
    """Eager fuses the multiplication, which therefore cannot overflow by itself."""
    return apply("fma", b, alpha, a) if a.kind == "f32" and alpha.attr != 1 else a + b * alpha


def simple(name: str, formula: Formula, *operands: str, rounds_numbers: bool = False) -> None:
    def lower(call: Call) -> Lazy:
        require(call.dtype != "bool", "arithmetic on bool")
        return mapped(call, formula, *(operands or ["self"]), rounds_numbers=rounds_numbers)

    OPS[name] = lower


for _name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"):
    simple(_name, partial(apply, _name))
for _name in ("neg", "abs", "sqrt", "rsqrt", "erf", "erfc", "erfinv", "lgamma"):
    simple(_name, partial(apply, _name))
for _name in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"):
    simple(_name, partial(apply, _name))
for _name in ("atan2", "hypot", "copysign"):
    simple(_name, partial(apply, _name), "self", "other")
for _name in ("floor", "ceil", "trunc"):
    simple(_name, partial(lambda op, x: apply(op, x) if x.kind == "f32" else x, _name))


@OPS.register("round")
def _round(call: Call) -> Lazy:
    require(not call["decimals"], "rounding to decimals")
    return mapped(call, lambda x: apply("rint", x) if x.kind == "f32" else x, "self")


simple("relu", lambda x: apply("max", x, 0))
simple("sigmoid", activations.sigmoid)
simple("silu", activations.silu)
simple("mish", activations.mish)
simple("silu_backward", activations.silu_backward, "grad_output", "self")
simple("mish_backward", activations.mish_backward, "grad_output", "self")
simple("hardswish_backward", activations.hardswish_backward, "grad_output", "self")
simple("hardtanh_backward", activations.hardtanh_backward, "grad_output", "self", "min_val", "max_val")
simple("digamma", _digamma)
simple("sign", lambda x: cast(x > 0, x.kind) - cast(x < 0, x.kind))
simple("maximum", partial(apply, "max"), "self", "other")
simple("minimum", partial(apply, "min"), "self", "other")
simple("fmax", lambda a, b: where((a > b) | apply("ne", b, b), a, b), "self", "other")
simple("fmin", lambda a, b: where((a < b) | apply("ne", b, b), a, b), "self", "other")
simple("sub", _difference, "self", "other", "alpha", rounds_numbers=True)
simple("lerp", _lerp, "self", "end", "weight")
simple("leaky_relu", lambda x, slope: where(x > 0, x, x * slope), "self", "negative_slope")
simple("hardtanh", lambda x, low, high: apply("min", apply("max", x, low), high), "self", "min_val", "max_val")
simple(
    "elu",
    lambda x, alpha, scale, inner: where(x > 0, x, apply("expm1", x * inner) * alpha) * scale,
    *("self", "alpha", "scale", "input_scale"),
)


@OPS.register("polygamma")
def _polygamma(call: Call) -> Lazy:
    require(call["n"] in (0, 1), "an order above 1")
    return mapped(call, _trigamma if call["n"] else _digamma, "self")


@OPS.register("add")
def _add(call: Call) -> Lazy:
    def formula(a: Expr, b: Expr, alpha: Expr) -> Expr:
        return a | (b & alpha) if a.kind == "bool" else _scaled_sum(a, b, alpha)

    return mapped(call, formula, "self", "other", "alpha", rounds_numbers=True)


@OPS.register("mul")
def _mul(call: Call) -> Lazy:
    return mapped(call, lambda a, b: a & b if a.kind == "bool" else a * b, "self", "other")


def _truncated_rest(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if a.kind == "f32" else a - apply("quot", a, b) * b


def _overshoots(a: Expr, b: Expr) -> Expr:
    """Returns whether rounding the quotient towards zero rounded it up."""
    rest = _truncated_rest(a, b)
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _floored(a: Expr, b: Expr) -> Expr:
    if a.kind != "f32":
        return apply("quot", a, b) - cast(_overshoots(a, b), a.kind)
    whole = apply("rint", (a - _truncated_rest(a, b)) / b) - cast(_overshoots(a, b), "f32")
    # A zero takes the sign of the true quotient, which is then finite.
    return where(apply("eq", b, 0), a / b, where(apply("eq", whole, 0), a / b * 0, whole))


def _floored_rest(a: Expr, b: Expr) -> Expr:
    rest = _truncated_rest(a, b)
    return where(_overshoots(a, b), rest + b, rest)


_DIVISIONS: dict[str, Formula] = {
    "fmod": _truncated_rest,
    "remainder": _floored_rest,
    "floor": _floored,
    "trunc": lambda a, b: apply("trunc", exact_quotient(a, b)) if a.kind == "f32" else apply("quot", a, b),
}


def _divided(name: str, call: Call) -> Lazy:
    """An integer divisor must be a plain number, since a zero would end the process where PyTorch raises an error."""
    divisor = call["other"]
    is_safe = isinstance(divisor, int) and 0 < divisor < 2 ** (8 * BYTES[call.dtype] - 1)
    require(call.dtype == "float32" or (KINDS[call.dtype] in ("i32", "i64") and is_safe), "this divisor or dtype")
    return mapped(call, _DIVISIONS[name], "self", "other")


OPS["fmod"], OPS["remainder"] = partial(_divided, "fmod"), partial(_divided, "remainder")


@OPS.register("div")
def _div(call: Call) -> Lazy:
    mode = call["rounding_mode"]
    return _divided(mode, call) if mode else mapped(call, _division(call), "self", "other")


@OPS.register("reciprocal")
def _reciprocal(call: Call) -> Lazy:
    return mapped(call, partial(_division(call), const(1, "f32")), "self")


def _division(call: Call) -> Formula:
    return exact_quotient if call.is_observed else Expr.__truediv__


def _shifted(formula: Formula, call: Call) -> Lazy:
    places = call["other"]
    require(isinstance(places, int) and 0 <= places < 8 * BYTES[call.dtype] - 1, "this shift")
    return mapped(call, lambda x: formula(x, const(1 << places, x.kind)), "self")


OPS["__lshift__"] = OPS["bitwise_left_shift"] = partial(_shifted, Expr.__mul__)
OPS["__rshift__"] = OPS["bitwise_right_shift"] = partial(_shifted, _floored)


@OPS.register("pow")
def _pow(call: Call) -> Lazy:
    power, is_float = call["exponent"], KINDS[call.dtype] == "f32"
    if isinstance(power, int | float) and power in range(-4, 9) and power and (is_float or power > 0):
        require(call.dtype != "bool", "arithmetic on bool")

        def repeated(x: Expr) -> Expr:
            result = math.prod([x] * (abs(int(power)) - 1), start=x)
            return result if power > 0 else _division(call)(const(1, "f32"), result)

        return mapped(call, repeated, "self")
    require(is_float, "integer powers")
    if power in (0.5, -0.5):
        return mapped(call, partial(apply, "sqrt" if power > 0 else "rsqrt"), "self")
    return mapped(call, partial(apply, "pow"), "self", "exponent", rounds_numbers=True)


@OPS.register("gelu")
def _gelu(call: Call) -> Lazy:
    return mapped(call, activations.tanh_gelu if call["approximate"] == "tanh" else activations.gelu, "self")


@OPS.register("gelu_backward")
def _gelu_backward(call: Call) -> Lazy:
    formula = activations.tanh_gelu_backward if call["approximate"] == "tanh" else activations.gelu_backward
    return mapped(call, formula, "grad_output", "self")


@OPS.register("elu_backward")
def _elu_backward(call: Call) -> Lazy:
    formula = partial(activations.elu_backward, is_result=call["is_result"])
    return mapped(call, formula, "grad_output", "self_or_result", "alpha", "scale", "input_scale")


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
    alike = [t for t in (x, other) if isinstance(t, Lazy) and t.kind != "bool" and (t.kind == "f32") == (kind == "f32")]
    dtypes = {t.dtype for t in [t for t in alike if t.shape] or alike}
    common = dtypes.pop() if len(dtypes) == 1 else "float32"
    kind = "i32" if common in NARROW_INTEGERS else kind

    def formula(a: Expr, b: Expr) -> Expr:
        return apply(op, *_in_32_bits(rounded(a, common), rounded(b, common)))

    return mapped(call, formula, "self", "other", kind=kind)


def _in_32_bits(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Narrows small positions, since the comparisons that make masks go twice as fast in 32 bits."""

    def is_small(v: Expr) -> bool:
        if v.op in ("add", "sub"):
            return all(arg.op in ("position", "const") and is_small(arg) for arg in v.args)
        return abs(v.attr) < 2**29 if v.op == "const" else v.op == "position" and below(v.indices[0] + 2**29, of(2**30))

    def narrowed(v: Expr) -> Expr:
        return apply(v.op, *map(narrowed, v.args)) if v.args else cast(v, "i32")

    return (narrowed(a), narrowed(b)) if a.kind == "i64" and is_small(a) and is_small(b) else (a, b)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    OPS[_name] = partial(_compare, _name)
for _name in ("and", "or", "xor"):
    OPS[f"logical_{_name}"] = OPS[f"bitwise_{_name}"] = partial(
        lambda op, call: mapped(call, partial(apply, op), "self", "other"), _name
    )
OPS["logical_not"] = OPS["bitwise_not"] = lambda call: mapped(call, partial(apply, "not"), "self")
OPS["isnan"] = lambda call: mapped(call, lambda x: apply("ne", x, x), "self", kind="f32")
OPS["signbit"] = lambda call: mapped(call, lambda x: apply("copysign", 1, x) < 0, "self", kind="f32")
OPS["isinf"] = lambda call: mapped(call, lambda x: apply("eq", apply("abs", x), math.inf), "self", kind="f32")


@OPS.register("where")
def _where(call: Call) -> Lazy:
    branches = [converted(call[name], call.dtype) for name in ("self", "other")]

    def formula(read: Reader, at: Point) -> Expr:
        yes, no = (read.broadcast(branch, at) for branch in branches)
        return where(element(call["condition"], "bool", read, at), yes, no)

    return Lazy(call.shape, call.dtype, formula)


def converted(x: Lazy, dtype: str) -> Lazy:
    if x.dtype == dtype:
        return x
    return pointwise(lambda v: rounded(cast(v, KINDS[dtype]), dtype), x, dtype=dtype)


@OPS.register("_to_copy")
def _to_copy(call: Call) -> Lazy:
    return converted(call.x, call.dtype)


@OPS.register("copy")
def _copy(call: Call) -> Lazy:
    source = converted(call["src"], call.dtype)
    return Lazy(call.shape, call.dtype, lambda read, at: read.broadcast(source, at), is_view=True)


@OPS.register("full", "full_like", "scalar_tensor", "_efficientzerotensor")
@OPS.register("empty", "empty_strided", "new_empty_strided", "empty_permuted")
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
    return Lazy(
        call.shape, call.dtype, lambda _, at: rounded(position(at[0] * step + start, kind), call.dtype), is_view=True
    )
