"""The decompositions for a graph that is differentiated."""

from collections.abc import Callable
from typing import Any

Table = dict[Any, Callable[..., Any]]


def for_training(table: Table) -> Table:
    """Adapts the table for inference. It applies after autograd, so every derivative is eager's own."""
    return dict(table)
