"""Dropout's counter-based generator. `frontend/training/dropout.py` defines the same bits in PyTorch."""

from gpu_runner.compiler.ir.expr import Expr, apply, position
from gpu_runner.compiler.ir.index import ONE, ZERO, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, offset
from gpu_runner.compiler.lowering.ops.call import Call, Table

OPS = Table()
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
"""The shifts and multipliers of a 32-bit hash, as found by the hash-prospector project. Only high bits are used, so
its last shift is left out."""


def threshold(p: float) -> int:
    """Returns the int32 that a share `p` of all int32s lie below."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def _mixed(bits: Expr) -> Expr:
    for shift, factor in ROUNDS:
        bits = apply("xor", bits, apply("and", apply("shr", bits, shift), (1 << 32 - shift) - 1)) * factor
    return bits


@OPS.register("keep_mask")
def _keep_mask(call: Call) -> Lazy:
    """The counter is a row and a column, so half the hashing is done once for a row."""

    def formula(read: Reader, at: Point) -> Expr:
        first, second = (read(call["keys"], [of(call["index"]), k]) for k in (ZERO, ONE))
        row = position(offset(at[:-1], contiguous(call.shape[:-1])), "i32")
        start = _mixed(apply("xor", _mixed(row + first), second))
        bits = _mixed(apply("xor", _mixed(position(at[-1] if at else ZERO, "i32") + start), row + second))
        return apply("ge", bits, threshold(call["p"]))

    return Lazy(call.shape, "bool", formula)
