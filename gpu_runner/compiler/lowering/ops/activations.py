"""The formulas of the smooth activations and of their derivatives. Each takes one exp and at most one division."""

import math

from gpu_runner.compiler.ir.expr import Expr, apply, const, exp, where

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
_GELU_MINIMUM = 0.751791525
"""GELU's derivative is zero at minus this."""
_GELU_TAIL = (
    -0.407850959, -0.265609546, -0.388599548, -0.0381348991, 0.0104635897,
    -0.00220815317, 0.000337948326, -3.46729036e-05, 2.10473617e-06, -5.66361257e-08,
)  # fmt: skip
"""A minimax fit to `log(gelu'(-a) / (_GELU_MINIMUM - a))`, lowest power first. It falls without bound as `a` grows."""


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x, "large"))


def silu(x: Expr) -> Expr:
    return x / (1 + exp(-x, "large"))


def silu_backward(gradient: Expr, x: Expr) -> Expr:
    s = sigmoid(x)
    return gradient * s * apply("fma", x, 1 - s, 1)


def mish(x: Expr) -> Expr:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2): one exp. Past 20 the ratio rounds to 1.
    e = exp(apply("min", x, 20.0), "small")
    n = e * (e + 2)
    return x * (n / (n + 2))


def mish_backward(gradient: Expr, x: Expr) -> Expr:
    e = exp(apply("min", x, 20.0), "small")
    n = e * (e + 2)
    r = 1 / (n + 2)
    slope = where(x > 20, 0.0, (e * r) * ((e + 1) * r) * 4)  # Of the ratio.
    return gradient * apply("fma", x, slope, n * r)


def gelu(x: Expr) -> Expr:
    return x * apply("ndtr", x)


def gelu_backward(gradient: Expr, x: Expr) -> Expr:
    """The derivatives at `x` and at `-x` add up to 1. The one at `-|x|` is a line times a bell curve."""
    a, exponent = apply("abs", x), const(_GELU_TAIL[-1], "f32")
    for coefficient in reversed(_GELU_TAIL[:-1]):
        exponent = apply("fma", exponent, a, coefficient)
    tail = (_GELU_MINIMUM - a) * exp(exponent, "small")
    return gradient * where(x < 0, tail, 1 - tail)


def _tanh_gelu_divisor(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which has no cancellation for negative u.
    return 1 + exp(x * (x * x * (-_GELU_SCALE * _GELU_CUBIC) - _GELU_SCALE), "large")


def tanh_gelu(x: Expr) -> Expr:
    return x / _tanh_gelu_divisor(x)


def tanh_gelu_backward(gradient: Expr, x: Expr) -> Expr:
    s = 1 / _tanh_gelu_divisor(x)
    inner_slope = apply("fma", x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE)
    return gradient * apply("fma", x * (s * (1 - s)), inner_slope, s)


# At a NaN, eager's vector loops and their scalar tails give different gradients. These follow the vector loops.
def hardswish_backward(gradient: Expr, x: Expr) -> Expr:
    return where(apply("le", x, -3), 0.0, where(apply("ge", x, 3), gradient, gradient * apply("fma", x, 1 / 3, 0.5)))


def hardtanh_backward(gradient: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return where((x > low) & (x < high), gradient, 0.0)


def elu_backward(gradient: Expr, x: Expr, alpha: Expr, scale: Expr, inner: Expr, is_result: bool) -> Expr:
    """With `is_result`, `x` is what ELU returned."""
    curve = x + alpha * scale if is_result else alpha * scale * exp(x * inner)
    return gradient * where(x > 0, scale, inner * curve)
