"""Chooses which of the forward graph's values are saved, and which the backward graph computes again.

The choice is a minimum cut, in bytes moved. Each value is an edge, which is cut if the value is saved. Each operator
has an edge from the source, which is cut if the backward graph runs it. No price depends on where a node is, so
equal layers get equal cuts. PyTorch's partitioner does the rest, from checkpoints' tags to building the two graphs.
"""

import functools
import math
from typing import Any
from unittest import mock

import networkx
import torch
from torch import Tensor, fx
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from gpu_runner.compiler.frontend.training.prices import (
    bytes_of,
    is_formula,
    is_fused,
    is_view,
    name_of,
    readers_of,
    reduces,
    source_of,
    value_of,
    work_of,
)

aten = torch.ops.aten
HOLDING = 1.0
"""Keeping a byte until the backward pass counts as moving this many. So memory decides where traffic is about equal."""
LAST_RESORT = 1e6
"""A price is multiplied by this where any other cut is better."""
_HOSTS = ("mm", "bmm", "addmm", "baddbmm", "convolution")
"""The pointwise operators after these are their epilogues, so their own results need not be written."""
_COPIES = ("clone", "_to_copy")
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def split(joint: fx.GraphModule, inputs: Any, **known: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    choose = functools.partial(_saved_values, partitioners.choose_saved_values_set)
    # The partitioner has no argument for this.
    with config.patch(recompute_views=True), mock.patch.object(partitioners, "choose_saved_values_set", choose):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **known)
    _follow_matmuls(backward.graph)
    backward.recompile()
    return forward, backward


def _follow_matmuls(graph: fx.Graph) -> None:
    """Moves each pointwise operator up to the matmul whose result it changes, if its other operands are there by then.

    Autograd runs one branch to its end before the next. So the two gradients of a gated activation would be apart, and
    only the first could be the matmul's epilogue.
    """
    places = {node: (k, 0) for k, node in enumerate(graph.nodes)}
    tails: dict[fx.Node, fx.Node] = {}
    """For each matmul, the last of the nodes that follow it."""
    hosts: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        operands = node.all_input_nodes
        if name_of(node) in _HOSTS:
            hosts[node] = tails[node] = node
        elif operands and (host := hosts.get(latest := max(operands, key=places.__getitem__))):
            is_as_large = bytes_of(node) == bytes_of(latest)
            if is_as_large and (is_view(node) or (is_formula(node) and not reduces(node))):
                if tails[host].next is not node:
                    tails[host].append(node)
                places[node] = places[host][0], places[tails[host]][1] + 1
                hosts[node], tails[host] = host, node


def _saved_values(usual: Any, graph: fx.Graph, info: partitioners.NodeInfo, memory_budget: float = 1) -> Any:
    """A user who sets `activation_memory_budget` gets PyTorch's choice, which recomputes matmuls to meet it."""
    return _Cut(graph, info).saved() if memory_budget == 1 else usual(graph, info, memory_budget)


class _Cut:
    def __init__(self, graph: fx.Graph, info: partitioners.NodeInfo) -> None:
        self._graph, self._output = graph, graph.output_node()
        self._forward = {*info.required_fw_nodes, *info.inputs}
        self._backward: set[fx.Node] = set()
        """The nodes that only the backward graph can have. Those in neither set can go in either graph."""
        self._depths: dict[fx.Node, int] = {}
        """The most unfused operators on a path to each node. Nodes of different depths are in different kernels."""
        for node in graph.nodes:
            if node not in self._forward and (node in info.required_bw_nodes or not self._can_go_first(node)):
                self._backward.add(node)
            deepest = max((self._depths[operand] for operand in node.all_input_nodes), default=0)
            self._depths[node] = deepest + (bytes_of(node) > 0 and node.op == "call_function" and not is_fused(node))
        updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
        self._updated = {update.args[0] for update in updates if update in self._forward} | _updated_afterwards(graph)
        self._gradients = set(self._output.all_input_nodes) & set(info.required_bw_nodes)

    def saved(self) -> list[fx.Node]:
        flow = networkx.DiGraph()
        flow.add_nodes_from(("source", "sink"))
        readers = (node for node in self._graph.nodes if node in self._backward and node is not self._output)
        needed = [operand for reader in readers for operand in reader.all_input_nodes if operand not in self._backward]
        needed += [node for node in self._graph.nodes if node in self._gradients and node not in self._backward]
        flow.add_edges_from(((node, "value"), "sink") for node in needed)  # An edge with no capacity is never cut.
        seen = set()
        while needed:
            if (node := needed.pop()) in seen:
                continue
            seen.add(node)
            flow.add_edge((node, "operator"), (node, "value"), **_capacity(self._to_save(node)))
            flow.add_edge("source", (node, "operator"), **_capacity(price := self._to_compute(node)))
            if price < math.inf:
                flow.add_edges_from(((operand, "value"), (node, "operator")) for operand in node.all_input_nodes)
                needed += node.all_input_nodes
        _, (before, after) = networkx.minimum_cut(flow, "source", "sink", flow_func=networkx.flow.boykov_kolmogorov)
        return [node for node in self._graph.nodes if (node, "operator") in before and (node, "value") in after]

    def _can_go_first(self, node: fx.Node) -> bool:
        """Returns whether the forward graph may compute what only the backward graph reads, such as a ReLU's mask."""
        operands = node.all_input_nodes
        if node.op != "call_function" or not self._backward.isdisjoint(operands):
            return False
        if isinstance(value_of(node), _NUMBERS) or node is not source_of(node):
            return True
        return (is_view(node) or is_formula(node)) and not any(map(_is_recomputed, (node, *operands)))

    def _to_save(self, node: fx.Node) -> float:
        value, size = value_of(node), bytes_of(node)
        if node.op == "placeholder":
            return (size + 1) * LAST_RESORT if node in self._updated else size
        if isinstance(value, _NUMBERS):
            return 1 if isinstance(value, torch.SymInt) else LAST_RESORT
        if isinstance(value, list | tuple):
            return math.inf
        if _is_recomputed(node) or (not _is_saved(node) and (is_view(node) or self._is_copy(node))):
            return (size + 1) * LAST_RESORT**2
        is_returned = node in self._forward and self._output in readers_of(node)
        return size * (1 + (not self._is_written(node)) + (0 if is_returned else HOLDING))

    def _to_compute(self, node: fx.Node) -> float:
        """Prices running the operator in the backward graph."""
        if node.op == "get_attr" or _is_recomputed(node):
            return 0
        if node.op == "placeholder" or _is_saved(node) or (node in self._forward and _is_snapshot(node)):
            return math.inf
        if isinstance(value_of(node), _NUMBERS):
            reads_data = name_of(node) in ("item", "_local_scalar_dense")
            return math.inf if reads_data else 0
        if is_view(node) or node is not source_of(node):
            return 0 if is_view(node) else self._to_write_again(node)
        if node not in self._forward:
            # It runs once either way. But a reduction can share a pass with another one, as a variance's mean does.
            shares_a_pass = reduces(node) and any(
                map(reduces, self._forward.intersection(node.all_input_nodes[0].users))
            )
            return self._to_write_again(node) + shares_a_pass * work_of(node)
        return work_of(node) + self._to_write_again(node) if is_formula(node) else math.inf

    def _to_write_again(self, node: fx.Node) -> float:
        """Prices writing and reading the value in the backward graph, if it cannot be fused there."""
        if not isinstance(value_of(node), Tensor) or not is_formula(node):
            return 0
        is_operand = any(reader not in self._forward and not is_fused(reader) for reader in self._readers(node))
        return 2 * bytes_of(node) if is_operand or (node in self._forward and self._is_read_later(node)) else 0

    def _is_written(self, node: fx.Node) -> bool:
        """Returns whether the forward graph writes the value even if it is not saved."""
        if node not in self._forward:
            return False
        if not is_fused(node) and name_of(source_of(node)) not in _HOSTS:
            return True
        readers = (reader for reader in readers_of(node) if reader in self._forward or reader is self._output)
        return not all(map(is_fused, readers)) or self._is_read_later(node)

    def _is_read_later(self, node: fx.Node) -> bool:
        """Returns whether the forward graph reads the value again after other kernels, as it does a residual stream.
        To recompute such a value is to recompute every layer's, all at the start of the backward pass."""
        later = (reader for reader in self._readers(node) if reader in self._forward and is_fused(reader))
        return self._depths[node] > 0 and any(self._depths[reader] > self._depths[node] for reader in later)

    def _readers(self, node: fx.Node) -> list[fx.Node]:
        return [reader for reader in readers_of(node) if reader is not self._output]

    def _is_copy(self, node: fx.Node) -> bool:
        """Returns whether the value copies an input, as autocast does a weight, or repeats a smaller value, as
        attention does its shared heads. To save it would hold the same data twice for the whole step."""
        original, repeats = node, False
        while is_view(original) or (name_of(original) in _COPIES and is_fused(original)):
            if _is_snapshot(original):
                return False
            copy, original = original, original.all_input_nodes[0]
            repeats |= name_of(copy) == "expand" and bytes_of(copy) > bytes_of(original)
        return original not in self._updated and (repeats or original.op == "placeholder")


def _updated_afterwards(graph: fx.Graph) -> set[fx.Node]:
    """Returns the inputs that AOTAutograd updates once the forward graph has run, as it does those that need grad."""
    made = tree_leaves(graph.output_node().meta.get("desc"))
    updated = [each.mutated_input for each in made if isinstance(each, InputMutationAOTOutput)]
    return {node for node in graph.find_nodes(op="placeholder") if node.meta.get("desc") in updated}


def _is_snapshot(node: fx.Node) -> bool:
    """Returns whether it is a plain clone of an input, which code makes so as to update the input before backward."""
    if node.target is not aten.clone.default or node.kwargs.get("memory_format") not in (None, torch.preserve_format):
        return False
    original = node.all_input_nodes[0]
    while is_view(original):
        original = original.all_input_nodes[0]
    return original.op == "placeholder"


def _is_recomputed(node: fx.Node) -> bool:
    """A size is not worth recomputing a tensor for."""
    is_tagged = partitioners.must_recompute(node) or (
        not _is_saved(node) and partitioners.must_recompute(source_of(node))
    )
    return is_tagged and not isinstance(value_of(node), _NUMBERS)


def _is_saved(node: fx.Node) -> bool:
    return node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE


def _capacity(price: float) -> dict[str, int]:
    """Gives an edge's attributes. Whole numbers keep the flow exact, however far apart the prices are."""
    return {"capacity": round(price * 64)} if price < math.inf else {}
