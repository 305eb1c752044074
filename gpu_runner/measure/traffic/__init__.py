"""Counts the bytes that a call moves and the kernels that it launches, with no GPU and whoever wrote its Triton.

A Triton launch is counted from its compiled IR, its grid and its arguments. ir.py parses the IR, walk.py follows it
through every program and loop trip with the integers of values.py and arithmetic.py, and footprint.py sums the
addresses. ptx.py reads the width of each load. A call into PyTorch is counted by its operands, in library.py.
work.py counts arithmetic. recording.py watches a whole call, and scoring.py makes a verdict's scorecard of that. The
counts are predictions, and say nothing of time.

Reads and writes are summed apart, and an atomic is both. Within one launch:

- A byte that several programs touch counts once, as if L2 served the rest: a norm's weight, a matmul's tiles.
- A byte that one program touches counts once for each sweep in which it does. A sweep is one run of a loop, or a
  stretch of code that a loop or a reduction ends. So a second pass over a row counts again, and the overlapping taps
  of a window do not.

No cache is modelled, so each figure comes with the two extremes: as if a cache served every repeat, or none.

The count cannot see shared bytes that outgrow L2, the rest of a sector that a strided access wastes, the passes and
launches inside a library call, or memory that inline assembly reaches through an integer. Nor does it know the data:
a mask that depends on it is taken to be true, addresses to be all different, and a loop to make at least one trip.
Each launch lists which of those it assumed.
"""
