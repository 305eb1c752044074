"""The work of `fusewright pack` that runs a kernel's code, and so happens in a sandboxed child."""
