"""The operator that `passes/fma.py` puts in a graph."""

from gpu_runner.compiler.ir.expr import Expr, apply
from gpu_runner.compiler.ir.lazy import Lazy
from gpu_runner.compiler.lowering.ops.call import Call, Table
from gpu_runner.compiler.lowering.ops.elementwise import mapped

OPS = Table()


@OPS.register("multiply_add")
def _multiply_add(call: Call) -> Lazy:
    def formula(a: Expr, b: Expr, addend: Expr) -> Expr:
        return apply(
            "fma", a, -b if call["negated"] == "product" else b, -addend if call["negated"] == "addend" else addend
        )

    return mapped(call, formula, "self", "other", "addend")
