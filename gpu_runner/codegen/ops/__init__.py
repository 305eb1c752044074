"""The lowering of each ATen operator to lazy tensors."""

from gpu_runner.codegen.ops import elementwise, indexing, reductions, windows
from gpu_runner.codegen.ops.call import Lowering

LOWERINGS: dict[str, Lowering] = {**elementwise.OPS, **indexing.OPS, **reductions.OPS, **windows.OPS}
"""By the operator's name without its overload."""

LIBRARY = frozenset({"mm", "bmm", "addmm", "baddbmm", "convolution"})
"""Left to the vendor's library by design."""
MOVES = frozenset(indexing.OPS)
"""Those that compute no new values."""
