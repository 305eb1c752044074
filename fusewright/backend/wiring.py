"""How the two halves of a training graph connect, for callers that run them without AOTAutograd's wrappers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput, TangentAOTInput
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta

from fusewright.backend.training_call import Wiring
from gpu_runner.compiler.frontend.aten import order_of

_PLAIN = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_OF_AN_INPUT = (OutputType.alias_of_input, OutputType.is_input)


def wiring_of(forward: fx.GraphModule, backward: fx.GraphModule, metadata: ViewAndMutationMeta) -> Wiring | None:
    """Returns None if the wrappers have more to do, as they do to update an input that needs a gradient."""
    made = list(forward.graph.output_node().meta.get("desc") or ())[: metadata.num_forward]
    infos, inputs = metadata.output_info, backward.graph.find_nodes(op="placeholder")
    if made[: len(infos)] != [PlainAOTOutput(k) for k in range(len(infos))] or metadata.num_mutated_inp_runtime_indices:
        return None
    tangents = [node for node in inputs if isinstance(node.meta.get("desc"), TangentAOTInput)]
    results: Any = forward.graph.output_node().args[0]
    if len(made) + len(inputs) - len(tangents) != len(results):
        return None
    views = []
    for k, info in enumerate(infos):
        if info.output_type not in _PLAIN:
            is_extra = info.output_type != OutputType.alias_of_intermediate_base_is_user_output
            start = -len(metadata.input_info) if info.output_type in _OF_AN_INPUT else len(infos) * is_extra
            views.append((k, start + (info.base_idx or 0)))
    sizes = sum(not isinstance(node.meta.get("val"), Tensor) for node in inputs)
    upstream = [(made.index(node.meta["desc"].output), order_of(node.meta["val"]) or ()) for node in tangents]
    return Wiring(len(infos), len(made), sizes, upstream, views)


def backward_arguments(wiring: Wiring, results: Sequence[Any]) -> list[Any]:
    """Returns arguments on which to time a backward graph, given the forward one's results."""
    upstream = [torch.ones_like(result) if isinstance(result, Tensor) else None for result in results[: wiring.results]]
    return wiring.arguments(results[wiring.results :], upstream)
