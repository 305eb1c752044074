"""Puts kept kernels that have their own backward pass into a graph from Dynamo, before autograd takes it apart.

They are matched among ATen operators like the others. A trace with a marker after each of Dynamo's nodes says which
of those nodes a match stands for.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.aot_autograd import aot_function
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensor

from agent_runtime.contracts.graph import Graph
from agent_runtime.errors import NoKernelError
from fusewright.backend.kept.choosing import Uses, choose
from fusewright.backend.kept.matching import Flow, Match, Pattern
from fusewright.backend.options import Options
from fusewright.backend.splitting import name_of, updates_in
from gpu_runner.compiler.frontend.aten import Origin, encode_aten
from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.lowering.nodes import tensors_of
from orchestrator.storage.kernel_store import Kept


@torch.library.custom_op("fusewright_kept_trace::mark", mutates_args=())
def _mark(tensor: Tensor, node: str) -> Tensor:
    return tensor.new_empty(0)


_mark.register_fake(lambda tensor, node: tensor.new_empty(0))


class _TracedError(Exception):
    """Ends AOTAutograd's work, since only its graph is wanted."""


class _Marking(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.marks: list[Tensor] = []
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        if n.target is torch._C._set_grad_enabled:
            return None
        result = super().run_node(n)
        if isinstance(result, Tensor) and n.op != "output":
            self.marks.append(_mark(result, n.name))
        return result


def with_training_kernels(
    module: fx.GraphModule, device: str, origins: Sequence[Origin], kernels: list[Kept], options: Options, uses: Uses
) -> fx.GraphModule:
    """Returns a copy of the graph that calls the kernels wherever they may serve, or the graph itself."""
    try:
        target = Flow(_marked(module, device, origins))
    except NoKernelError as error:  # Mostly the graph is then split, and its parts are searched.
        uses.notes[f"no kept kernel that trains was looked for in this graph, because {error}"] = None
        return module
    marks = (node for node in target.nodes if node.op.startswith("fusewright_kept_trace."))
    held = {node.args["node"]: target.resolved(tensors_of(node)[0]) for node in marks}
    editor = _Editor(module, held, uses)
    choose(kernels, target, options, uses, editor.take)
    return editor.finished() if uses.calls else module


def _marked(module: fx.GraphModule, device: str, origins: Sequence[Origin]) -> Graph:
    """Traces the forward pass without gradients, as the problem of a kept kernel was exported."""
    found: list[Graph] = []

    def run(*args: Any) -> list[Tensor]:
        (marking := _Marking(module)).run(*args)
        return marking.marks

    def keep(gm: fx.GraphModule, example_inputs: Any) -> Any:
        found.append(encode_aten(gm, device, origins, {}))
        raise _TracedError

    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    mode = next(example.fake_mode for example in examples if isinstance(example, FakeTensor))
    with mode:
        fresh = [_fresh(example) if isinstance(example, Tensor) else example for example in examples]
    with contextlib.suppress(_TracedError), tracing(TracingContext(mode)), torch.no_grad(), decomposing() as table:
        aot_function(run, keep, decompositions=table, keep_inference_input_mutations=True)(*fresh)
    return found[0]


def _fresh(fake: Tensor) -> Tensor:
    return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)


class _Editor:
    def __init__(self, module: fx.GraphModule, held: dict[str, str], uses: Uses) -> None:
        """`held` has the ATen value of each of Dynamo's nodes that is a tensor."""
        self.module, self.held, self.uses = module, held, uses
        self._places = {node: k for k, node in enumerate(module.graph.nodes)}
        self._first = {held[node.name]: node for node in reversed(self._places) if node.name in held}
        self._in_place = updates_in(module)
        self._calls: dict[fx.Node, list[tuple[str, list[fx.Node], list[fx.Node]]]] = {}
        """The calls to insert before each node: the name of the place, its inputs and its outputs."""
        self._inner: set[fx.Node] = set()

    def take(self, kept: Kept, pattern: Pattern, match: Match) -> None:
        names = [value.name for _, value in match.inputs]
        if any(value.name not in self._first for _, value in match.outputs):
            raise NoKernelError("one of its results lies inside one of the model's operators")
        outputs = [self._first[value.name] for _, value in match.outputs]
        region, sources = self._region(outputs, set(names))
        if sources.keys() != set(names):
            raise NoKernelError("one of its inputs lies inside one of the model's operators")
        inputs = [sources[name] for name in names]
        trained = [k for k, node in enumerate(inputs) if _needs_gradient(node)]
        if not trained:
            raise NoKernelError("it was verified with --backward, and that part needs no gradients")
        if not all(match.inputs[k][0].requires_grad for k in trained):
            raise NoKernelError("a gradient is needed here that it was not verified to give")
        start = self._start(region, inputs, outputs)
        self._calls.setdefault(start, []).append((self.uses.add(kept, pattern, match, trained), inputs, outputs))
        self._inner |= region

    def _region(self, outputs: list[fx.Node], names: set[str]) -> tuple[set[fx.Node], dict[str, fx.Node]]:
        """Returns Dynamo's nodes that compute the outputs, and the node that holds each of the named inputs."""
        pending, region, sources = list(outputs), set[fx.Node](), dict[str, fx.Node]()
        while pending:
            node = pending.pop()
            if (name := self.held.get(node.name)) in names:
                if _needs_gradient(sources.setdefault(name, node)) != _needs_gradient(node):
                    raise NoKernelError("the model stops a gradient inside that part")
            elif node not in region and _tensors(node):
                region.add(node)
                pending += node.all_input_nodes
        for node in region:
            if node.op == "placeholder" or isinstance(node.target, torch._ops.HigherOrderOperator):
                raise NoKernelError("that part is inside a checkpoint, or has a backward pass of its own")
            is_cut = any(t.is_floating_point() for t in _tensors(node)) and not _needs_gradient(node)
            if is_cut and any(map(_needs_gradient, node.all_input_nodes)) and not name_of(node).endswith("_like"):
                raise NoKernelError("the model stops a gradient inside that part")
        return region, sources

    def _start(self, region: set[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]) -> fx.Node:
        """Returns the node before which the call goes. Its inputs must be ready there, and still as they were made."""
        place, ready = self._places.__getitem__, max(map(self._places.__getitem__, inputs))
        start = min((node for node in region if place(node) > ready), key=place)
        if any(place(user) < place(start) for node in outputs for user in node.users if user not in region):
            raise NoKernelError("the model uses one of its results before all its inputs are ready")
        first, last = min(map(place, region)), max(map(place, region))
        for node in list(self._places)[first : last + 1]:
            if node.target is torch._C._set_grad_enabled:
                raise NoKernelError("the model stops a gradient inside that part")
            if node.name not in self._in_place:
                continue
            changed: Any = node.args[0] if node.args and "out" not in node.kwargs else None
            is_seen = changed in region and any(u not in region and place(u) > place(node) for u in changed.users)
            if node not in region or changed not in region or is_seen:
                raise NoKernelError("the model updates a tensor in place inside that part")
        return start

    def finished(self) -> fx.GraphModule:
        graph, copies, results = fx.Graph(), dict[fx.Node, fx.Node](), dict[fx.Node, fx.Node]()

        def current(node: fx.Node) -> fx.Node:
            return results.get(node) or copies[node]

        def within(node: fx.Node) -> fx.Node:
            """What the model still needs of a region is computed from its own nodes, which may work in place."""
            return copies[node] if node in self._inner else current(node)

        for node in self._places:
            for place, inputs, outputs in self._calls.get(node, ()):
                call = graph.call_function(torch.ops.fusewright_kept.forward.default, (place, [*map(current, inputs)]))
                call.meta["stack_trace"] = outputs[-1].meta.get("stack_trace")
                for k, output in enumerate(outputs):
                    results[output] = graph.call_function(operator.getitem, (call, k))
                    results[output].meta = dict(output.meta)
            copies[node] = graph.node_copy(node, within if node in self._inner else current)
            vars(copies[node])["_dynamo_source"] = getattr(node, "_dynamo_source", None)
        for node in reversed(self._places):
            if node in self._inner and not copies[node].users:
                graph.erase_node(copies[node])
        changed = fx.GraphModule(self.module, graph)
        changed.meta.update(self.module.meta)
        vars(changed)["_param_name_to_source"] = getattr(self.module, "_param_name_to_source", None) or {}
        return changed


def _tensors(node: fx.Node) -> list[Tensor]:
    values = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
    return [value for value in values if isinstance(value, Tensor)]


def _needs_gradient(node: fx.Node) -> bool:
    return any(tensor.requires_grad for tensor in _tensors(node))
