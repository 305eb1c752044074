"""Makes arguments of the tensors that Dynamo leaves as a graph's attributes, as it does an optimizer's parameters.

The checks run a graph on copies of what it updates, and can copy only what is passed in.
"""

import operator

from torch import Tensor, fx


def with_state_as_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, tuple[Tensor, ...]]:
    """Returns a graph that takes further arguments after its own, and those arguments."""
    sources = getattr(module, "_param_name_to_source", None) or {}
    attributes = (node.target for node in module.graph.find_nodes(op="get_attr") if node.target in sources)
    held = {name: value for name in attributes if isinstance(value := operator.attrgetter(str(name))(module), Tensor)}
    if not held:
        return module, ()
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
        vars(copies[node])["_dynamo_source"] = getattr(node, "_dynamo_source", None)
    added = {name: graph.placeholder(f"held_{k}") for k, name in enumerate(held)}
    for node in module.graph.nodes:
        if node.op == "get_attr" and node.target in added:
            copies[node] = added[node.target]
            copies[node].meta = dict(node.meta)
            vars(copies[node])["_dynamo_source"] = sources[node.target]
        elif node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    lifted = fx.GraphModule(module, graph)
    lifted.meta.update(module.meta)
    vars(lifted)["_param_name_to_source"] = sources
    return lifted, tuple(held.values())
