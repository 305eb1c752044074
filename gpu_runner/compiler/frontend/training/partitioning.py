"""The `partition_fn` that AOTAutograd is given, and the settings that it needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx
from torch._functorch import config

from gpu_runner.compiler.frontend.training.adapters import rewrite_adapters
from gpu_runner.compiler.frontend.training.attention import rewrite_attention
from gpu_runner.compiler.frontend.training.dropout import rewrite_dropout
from gpu_runner.compiler.frontend.training.heads.rewriting import rewrite_heads
from gpu_runner.compiler.frontend.training.images.batch_norm import rewrite_batch_norms
from gpu_runner.compiler.frontend.training.images.layouts import lay_out_images
from gpu_runner.compiler.frontend.training.images.pooling import rewrite_pools
from gpu_runner.compiler.frontend.training.saving import split
from gpu_runner.compiler.frontend.training.statistics import rewrite_statistics

REWRITES: tuple[Callable[[fx.Graph], None], ...] = (
    rewrite_dropout,
    rewrite_heads,
    rewrite_adapters,
    rewrite_batch_norms,
    rewrite_pools,
    rewrite_attention,
    rewrite_statistics,
)  # fmt: skip
"""Each edits the joint graph in place, in this order."""


def partition(joint: fx.GraphModule, inputs: Any, **known: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    for rewrite in REWRITES:
        rewrite(joint.graph)
    forward, backward = split(joint, inputs, **known)
    lay_out_images(forward.graph, backward.graph)
    return forward, backward


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    with config.patch(
        force_non_lazy_backward_lowering=True,  # So that a failure comes while the graph can still be left to PyTorch.
        donated_buffer=False,  # A donated tensor would rule out `retain_graph`.
        backward_pass_autocast="off",  # PyTorch's docs have `backward` called outside autocast.
    ):
        yield
