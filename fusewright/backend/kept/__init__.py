"""Uses the kernels that LLMs won in earlier runs, wherever a graph contains what one of them computes.

`matching` finds those places and `binding` connects a kernel to each. `adopting` then puts calls of the `operators`
into a compiled graph; `training` does so before autograd, for a kernel that has its own backward pass.
"""

from fusewright.backend.kept import operators

__all__ = ["operators"]
