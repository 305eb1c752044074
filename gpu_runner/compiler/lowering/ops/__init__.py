"""The lowering of each ATen operator to lazy tensors."""

from gpu_runner.compiler.lowering.ops import (
    bags,
    batch_norm,
    elementwise,
    fused,
    gathers,
    indexing,
    likelihood,
    norms,
    random,
    ranking,
    reductions,
    resampling,
    scatters,
    windows,
)
from gpu_runner.compiler.lowering.ops.call import Lowering

_FAMILIES = (
    bags,
    batch_norm,
    elementwise,
    fused,
    gathers,
    indexing,
    likelihood,
    norms,
    random,
    ranking,
    reductions,
    resampling,
    scatters,
    windows,
)
LOWERINGS: dict[str, Lowering] = {name: lowering for family in _FAMILIES for name, lowering in family.OPS.items()}
"""The lowerings by operator name, without the overload. To add one, register it in its family's `OPS`."""

LIBRARY = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"})
"""These operators go to the vendor's library by design, unless a template kernel takes them."""
MOVES = frozenset([*indexing.OPS, *gathers.OPS, *ranking.OPS, *scatters.OPS])
"""These operators only move elements, so their results need no rounding."""
