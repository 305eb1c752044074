"""The lowering of each ATen operator to lazy tensors."""

from gpu_runner.compiler.lowering.ops import attention, elementwise, gathers, indexing, norms, reductions, windows
from gpu_runner.compiler.lowering.ops.call import Lowering

LOWERINGS: dict[str, Lowering] = {
    name: lowering
    for family in (attention, elementwise, gathers, indexing, norms, reductions, windows)
    for name, lowering in family.OPS.items()
}
"""By the operator's name without its overload."""

LIBRARY = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution"})
"""Left to the vendor's library by design."""
MOVES = frozenset([*indexing.OPS, *gathers.OPS])
"""Those that compute no new values."""
