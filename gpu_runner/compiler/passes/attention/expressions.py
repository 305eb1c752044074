"""Tests and simplifies the expressions that attention computes for every score."""

import math

from gpu_runner.compiler.ir.expr import Expr, apply, where
from gpu_runner.compiler.ir.masks import ROUNDINGS, dependents, rebuilt

_JUMPS = ("floor", "ceil", "trunc", "rint", "fmod")


def is_plain_load(value: Expr) -> bool:
    return value.op == "load" and len(value.indices) == 1


def narrowed(value: Expr, dtype: str) -> Expr:
    """Leaves out the rounding to an operand's dtype, which the kernel does anyway."""
    return value.args[0] if value.op == f"to_{dtype}" else value


def unscaled(operand: Expr, dtype: str) -> tuple[Expr, float]:
    """Takes a constant factor off a load, to be applied to the scores. Over 1, it could overflow here and not there."""
    value, factor = _scaled(operand := narrowed(operand, dtype))
    return (value, factor) if is_plain_load(value) and factor <= 1 else (operand, 1.0)


def _scaled(value: Expr) -> tuple[Expr, float]:
    """Splits off a positive constant factor, through any mask of -inf."""
    match value.op, value.args:
        case "mul" | "div", (x, by) if by.op == "const" and 1e-10 < by.attr < 1e10:
            inner, factor = _scaled(x)
            return inner, factor * by.attr if value.op == "mul" else factor / by.attr
        case "where", (condition, yes, no) if -math.inf in (yes.attr, no.attr):
            inner, factor = _scaled(no if yes.attr == -math.inf else yes)
            return where(condition, *((yes, inner) if yes.attr == -math.inf else (inner, no))), factor
    return value, 1.0


def simplified(logit: Expr, score: Expr) -> tuple[Expr, float]:
    """Returns a logit that is cheaper to compute, and a factor that is left to the softmax."""
    return (logit, 1.0) if _jumps(logit, score) else _scaled(cheaper(logit, score))


def cheaper(value: Expr, score: Expr) -> Expr:
    """Saves work on every score. Unless a comparison would show it, scores keep the bits that bfloat16 would lose."""
    scored = dependents(value, score)

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if node not in scored:
            return None
        if node.op == "to_bfloat16":
            return args[0]
        if node.op == "div" and args[1].op == "const" and 1e-10 < abs(args[1].attr) < 1e10:
            return apply("mul", args[0], 1 / args[1].attr)
        return args[1] * args[0] if node.op == "mul" and args[0].op == "const" else None

    return value if _jumps(value, score) else rebuilt(value, change)


def _jumps(value: Expr, score: Expr) -> bool:
    return any(node.kind != "f32" or node.op in _JUMPS for node in dependents(value, score))


def is_linear(value: Expr, source: Expr) -> bool:
    """Returns whether `value` is `source` times something else, but for rounding."""
    linear = dependents(value, source)

    def stays_linear(node: Expr) -> bool:
        depends = [arg in linear for arg in node.args]
        if node.op == "where":
            return not depends[0] and all(arg in linear or (arg.op, arg.attr) == ("const", 0) for arg in node.args[1:])
        if node.op == "mul":
            return not all(depends)
        if node.op == "div":
            return not depends[1]
        return node.op in ("add", "sub", "neg", *ROUNDINGS) and all(depends)

    return value in linear and all(stays_linear(node) for node in linear if node is not source)


def exactly(value: Expr, source: Expr, new: Expr) -> Expr:
    """Puts `new` in the place of `source`, and leaves out the roundings of whatever is computed from that."""
    computed = dependents(value, source)

    def change(node: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return new if node is source else args[0] if node in computed and node.op in ROUNDINGS else None

    return rebuilt(value, change)
