"""Counts the bytes that a call moves and the kernels that it launches, with no GPU and whoever wrote its Triton.

A Triton launch is counted from its compiled IR, its grid and its arguments. ir.py parses the IR, walk.py follows it
through every program and loop trip with the integers of values.py, and footprint.py sums the addresses. ptx.py reads
the width of each load. A call into PyTorch is counted by its operands, in library.py. recording.py watches a whole
call. The counts are predictions, and say nothing of time.

Reads and writes are summed apart, and an atomic is both. Within one launch:

- A byte that several programs touch counts once, as if L2 served the rest: a norm's weight, a matmul's tiles.
- A byte that one program touches counts once for each sweep in which it does. A sweep is one run of a loop, or a
  stretch of code that a loop or a reduction ends. So a second pass over a row counts again, and the overlapping taps
  of a window do not.

No cache is modelled, so each figure comes with the two extremes: as if a cache served every repeat, or none.
"""
