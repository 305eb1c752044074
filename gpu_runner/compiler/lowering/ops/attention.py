"""What `scaled_dot_product_attention` needs from lowering. On a GPU, that is the layout of the library's result.

On a CPU, it is two operators that keep a NaN or an infinity in a value from the rows that causal attention gives no
view of it. `frontend/attention.py` defines them. Both do nothing unless the keys can fill more than one block.
"""

import math

from gpu_runner.compiler.ir.expr import KINDS, Buffer, Expr, all_hold, apply, cast, guarded, where
from gpu_runner.compiler.ir.index import ONE, Index, never_negative, of
from gpu_runner.compiler.ir.lazy import Lazy, Point, Reader, contiguous, new_point, pointwise, put
from gpu_runner.compiler.lowering.ops.call import Call, Table
from gpu_runner.compiler.lowering.ops.reductions import scan

OPS = Table()
KEY_BLOCK = 512
"""Eager's CPU kernel skips the blocks of this many keys that lie wholly in a row's future."""
_ROWS = 2


def result_order(query: Lazy) -> tuple[int, ...]:
    """The library lays its result out as the query is, which is often with the heads inside the rows."""
    if len(query.shape) != 4 or ONE in query.shape[1:3] or query.dtype not in KINDS:
        return ()
    point, variables = new_point(query.shape)
    value = Reader(lambda t: None if t.is_view else Buffer("", t.dtype, t.shape, contiguous(t.shape)))(query, point)
    head, row = (value.indices[0].stride(v) if value.op == "load" else None for v in variables if of(v) in point[1:3])
    return (0, 2, 1, 3) if head and row and not (head + row).vars and head.example < row.example else ()


def _has_one_block(values: Lazy) -> bool:
    length = values.shape[_ROWS]
    limits = [getattr(atom, "most", None) for atom in length.atoms()]
    return all(limits) and length.largest <= KEY_BLOCK


def _is_withheld(value: Expr, row: Index) -> Expr:
    return all_hold([row - KEY_BLOCK]) & apply("not", apply("abs", value) < math.inf)


@OPS.register("withhold_nonfinite")
def _withhold(call: Call) -> Lazy:
    if _has_one_block(values := call.x):
        return values
    return Lazy(call.shape, call.dtype, lambda read, at: where(_is_withheld(v := read(values, at), at[_ROWS]), 0, v))


@OPS.register("restore_nonfinite")
def _restore(call: Call) -> Lazy:
    if _has_one_block(values := call["values"]):
        return call.x
    withheld = Lazy(
        values.shape, "float32", lambda read, at: where(_is_withheld(v := read(values, at), at[_ROWS]), v, 0)
    )
    sums = scan("sum", withheld, _ROWS, "float32")
    counts = scan("sum", pointwise(lambda v: cast(cast(v, "bool"), "i32"), withheld, dtype="int32"), _ROWS, "int32")
    last = values.shape[_ROWS] - 1

    def formula(read: Reader, at: Point) -> Expr:
        def up_to(running: Lazy, row: Index) -> Expr:
            if never_negative(last - row):
                return read(running, put(at, _ROWS, row))
            whole = read(running, put(at, _ROWS, last))
            return guarded([last - row], lambda: read(running, put(at, _ROWS, row)), whole)

        row = at[_ROWS]
        is_ahead = up_to(counts, row // KEY_BLOCK * KEY_BLOCK + KEY_BLOCK - 1) > up_to(counts, row)
        return where(is_ahead, math.nan, read(call.x, at) + up_to(sums, row))

    return Lazy(call.shape, call.dtype, formula)
