"""Packed kernels in an environment that has only torch. Run `python -m benchmarks.packed`."""
