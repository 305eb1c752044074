"""Chooses which of the forward graph's values are saved, and which the backward graph computes again."""

from typing import Any

from torch import fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition


def split(joint: fx.GraphModule, inputs: Any, **known: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Takes the cut through the graph that moves the fewest bytes. A view is never saved, so a weight stays itself."""
    with config.patch(recompute_views=True):
        return min_cut_rematerialization_partition(joint, inputs, **known)
