"""The back end of `torch.compile(model, backend="fusewright")`, which PyTorch finds by its entry point.

Dynamo captures and guards each graph, and `compiling` has AOTAutograd lower it to ATen for the compiler. `checking`
compares its first calls with eager, and `explain` reports on the graphs that `records` lists.
"""

from fusewright.backend.entry import fusewright

__all__ = ["fusewright"]
