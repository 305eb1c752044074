"""Chooses the layouts that the two halves of a convolutional network must agree on.

An image that the forward graph computes channels-last is saved so, and a filter's gradient is laid out as the filter
is. Both follow from the strides of the graphs' fake values, which this module replaces.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from agent_runtime.contracts.graph import Graph, Input, Node, Size
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.nodes import NodeEncoder
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.compiler.lowering.ops import LIBRARY, LOWERINGS
from gpu_runner.compiler.passes.layouts import turned_values

aten = torch.ops.aten


def lay_out_images(forward: fx.Graph, backward: fx.Graph) -> None:
    for call in backward.find_nodes(op="call_function", target=aten.convolution_backward.default):
        _lay_out_filter_gradient(call)
    convolutions = forward.find_nodes(op="call_function", target=aten.convolution.default)
    if not convolutions or convolutions[0].meta["val"].device.type != "cpu":
        return
    encoder = _AtExampleSizes()
    try:
        turned = turned_values(encoder.graph(forward))
    except (NoKernelError, UnknownSizeError):  # The graph's own encoding says why.
        return
    given = {node.name: node for node in backward.find_nodes(op="placeholder")}
    results = [node for node in forward.output_node().all_input_nodes if _is_strided(node.meta.get("val"))]
    returned = Counter(tree_leaves(forward.output_node().args))
    sharers = Counter(StorageWeakRef(node.meta["val"].untyped_storage()) for node in results)
    for node in results:
        is_only_saved = node.name in given and returned[node] == 1
        if not is_only_saved or encoder.name_of(node) not in turned:
            continue
        value = node.meta["val"]
        is_own = sharers[StorageWeakRef(value.untyped_storage())] == 1
        if is_own and all(map(_takes_any_layout, (*node.users, *given[node.name].users))):
            with value.fake_mode:
                last = value.new_empty(value.movedim(1, -1).shape).movedim(-1, 1)
            for own in (node, given[node.name]):
                own.meta = own.meta | {"val": last}


def _lay_out_filter_gradient(call: Any) -> None:
    """Otherwise autograd would copy it."""
    weight = call.args[2].meta["val"]
    for picked in call.users:
        if picked.args[1] == 1 and all(user.op == "output" for user in picked.users):
            with weight.fake_mode:
                picked.meta = picked.meta | {"val": torch.empty_like(weight)}


def _is_strided(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


def _takes_any_layout(user: fx.Node) -> bool:
    """An operator that PyTorch runs may count on eager's layout, and a `view` is slow to read from another."""
    if not isinstance(user.target, torch._ops.OpOverload):
        return user.op == "output" or user.target is operator.getitem
    name = user.target.overloadpacket.__name__
    is_ours = user.target.namespace in ("aten", "fusewright") and name in (*LOWERINGS, *LIBRARY, "sym_size")
    return is_ours and name != "view" and not name.startswith("as_strided")


class _AtExampleSizes(NodeEncoder):
    """Encodes as much of a graph as the layout pass reads, and adds no guards."""

    def graph(self, graph: fx.Graph) -> Graph:
        inputs, nodes = list[Input](), list[Node]()
        for node in graph.nodes:
            if node.op == "call_function":
                nodes += filter(None, [self._node(node)])
            elif _is_strided(value := node.meta.get("val")):
                strides = tuple(map(self._size, value.stride()))
                inputs.append(Input(value=self._value(node.name, value), access="", strides=strides))
        return Graph(
            device="cpu", symbols=(), inputs=tuple(inputs), nodes=tuple(nodes), outputs=(), returns="", parameters=()
        )

    def name_of(self, node: fx.Node) -> str:
        return self._name(node)

    def _size(self, size: Any) -> Size:
        is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
        if (example := size.node.hint if is_symbolic else size) is None:
            raise UnknownSizeError
        return int(example)
