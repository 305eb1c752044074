"""Finds where a graph computes what a kept kernel does, whatever the names and whatever else the graph computes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from agent_runtime.contracts.graph import Graph, Input, Node, Value
from fusewright.backend.kept.sizes import Pair, can_agree
from gpu_runner.compiler.lowering.nodes import is_tensor, op_of, tensors_of

MOST_STEPS = 20_000
"""The search from one starting point ends after this many, since each commutative operator may double it."""
_PERMUTE = "aten.permute.default"
_VIEWS = {"view", "_unsafe_view", "reshape"}
_PASS_THROUGH = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy", "expand", "slice", "_to_copy", *_VIEWS}
"""These return their operand's values unchanged, if the result has its shape and dtype."""
_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}
_NO_VALUES = {"memory_format", "layout", "pin_memory", "non_blocking", "implicit"}
"""The arguments that make no difference to a result's values."""


class Flow:
    """A graph's values and the nodes that make them, without the operators that change no value."""

    def __init__(self, graph: Graph, nodes: Sequence[Node] | None = None) -> None:
        self.graph, self.nodes = graph, graph.nodes if nodes is None else nodes
        self.inputs = {given.value.name: given for given in graph.inputs}
        self.values = {name: given.value for name, given in self.inputs.items()}
        self.makers: dict[str, tuple[Node, int]] = {}
        self.forms: dict[str, tuple[Node, int]] = {}
        """Like `makers`, but in the form that is compared."""
        self.by_operator = defaultdict[tuple[str, int], list[str]](list)
        self._same: dict[str, str] = {}
        for node in self.nodes:
            for place, result in enumerate(node.results):
                if not result:
                    continue
                self.values[result.name], self.makers[result.name] = result, (node, place)
                if source := self._passed_through(node, result):
                    self._same[result.name] = self.resolved(source)
                else:
                    self.forms[result.name] = (form := self._as_select(node) or node), place
                    self.by_operator[_kind(form), place].append(result.name)

    def resolved(self, name: str) -> str:
        return self._same.get(name, name)

    def between(self, inputs: Iterable[str], outputs: Iterable[str]) -> list[Node]:
        """Returns the nodes that compute the outputs from the inputs, in the graph's order."""
        pending, seen, found = list(outputs), set(inputs), set[int]()
        while pending:
            if (name := pending.pop()) not in seen and name in self.makers:
                seen.add(name)
                found.add(id(node := self.makers[name][0]))
                pending += tensors_of(node)
        return [node for node in self.nodes if id(node) in found]

    def _passed_through(self, node: Node, result: Value) -> str | None:
        if node.op == _PERMUTE:
            return self._unpermuted(node)
        if not node.op.startswith("aten.") or op_of(node) not in _PASS_THROUGH:
            return None
        source = self.values[tensors_of(node)[0]]
        is_same = (source.dtype, source.shape, source.device) == (result.dtype, result.shape, result.device)
        return source.name if is_same else None

    def _as_select(self, node: Node) -> Node | None:
        """Export unpacks a tensor with a slice and a squeeze for each part, where Dynamo selects."""
        if node.op != "aten.squeeze.dims":
            return None
        cut = self.makers.get(tensors_of(node)[0], (None,))[0]
        if not cut or cut.op != "aten.slice.Tensor":
            return None
        args = _arguments(cut, self)
        is_single = isinstance(args["start"], int) and args["start"] >= 0 and args["end"] == args["start"] + 1
        if not is_single or _arguments(node, self)["dim"] != [args["dim"]]:
            return None
        selected = {"self": args["self"], "dim": args["dim"], "index": args["start"]}
        return node.model_copy(update={"op": "aten.select.int", "args": selected})

    def _unpermuted(self, node: Node) -> str | None:
        """Returns the value that a permutation leaves as it is, or turns back into."""
        (name,), axes = tensors_of(node), _arguments(node, self)["dims"]
        if axes == sorted(axes):
            return name
        earlier = self.makers.get(self.resolved(name), (None,))[0]
        if not earlier or earlier.op != _PERMUTE:
            return None
        both = [_arguments(earlier, self)["dims"][axis] for axis in axes]
        return tensors_of(earlier)[0] if both == sorted(both) else None


@dataclass(frozen=True)
class Match:
    inputs: list[tuple[Input, Value]]
    """Each input that the kernel reads, and the value that is in its place."""
    outputs: list[tuple[int, Value]]
    """The position of each of the kernel's results that it computes, and the value that is in its place."""
    nodes: list[Node]
    sizes_agree: bool


@dataclass
class _State:
    """A match in the making."""

    pending: list[tuple[str, str]]
    bound: dict[str, str] = field(default_factory=dict)
    sizes: list[Pair] = field(default_factory=list)

    def then(self, pairs: Iterable[tuple[str, str]]) -> "_State":
        return _State([*self.pending, *pairs], dict(self.bound), list(self.sizes))


class Pattern:
    """What a kept kernel computes."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], outputs: Sequence[str], variant: int) -> None:
        self.variant = variant
        self.flow = flow = Flow(graph, nodes)
        self.outputs = [flow.resolved(name) for name in outputs]
        made = [name for name in flow.makers if name in self.outputs]
        self._roots = made[::-1]  # The last one has the most before it, and so rules out the most.
        self.operators = len(flow.between((), made))

    def matches(self, target: Flow) -> Iterator[list[Match]]:
        """Yields, for each place that has the same operators, the ways in which it has them."""
        for name in self._candidates(self._roots[0], target) if self._roots else ():
            if found := [self._match(state, target) for state in self._completed(name, target)]:
                yield found

    def _candidates(self, root: str, target: Flow) -> list[str]:
        node, place = self.flow.forms[root]
        return target.by_operator.get((_kind(node), place), [])

    def _completed(self, start: str, target: Flow) -> Iterator[_State]:
        states, found = [_State([(self._roots[0], start)])], 0
        for _ in range(MOST_STEPS):
            if not states or found == 8:
                return
            state = states.pop()
            if state.pending:
                states += self._stepped(state, target)
            elif root := next((root for root in self._roots if root not in state.bound), None):
                states += [state.then([(root, name)]) for name in reversed(self._candidates(root, target))]
            else:
                found += 1
                yield state

    def _stepped(self, state: _State, target: Flow) -> list[_State]:
        """Compares one pair of values. Returns the states that can follow, the likeliest last."""
        own, other = state.pending.pop()
        own, other = self.flow.resolved(own), target.resolved(other)
        if own in state.bound:
            return [state] if state.bound[own] == other else []
        ours, theirs = self.flow.values[own], target.values[other]
        if (ours.dtype, len(ours.shape), ours.device) != (theirs.dtype, len(theirs.shape), theirs.device):
            return []
        state.bound[own] = other
        state.sizes += zip(ours.shape, theirs.shape, strict=True)
        if given := self.flow.inputs.get(own):
            is_there = other in target.inputs and target.inputs[other].access == given.access
            return [state] if is_there or not is_literal(given) else []
        if other not in target.makers:
            return []
        (node, place), (rival, rivals_place) = self.flow.forms[own], target.forms[other]
        operands: list[tuple[str, str]] = []
        if (_kind(node), place, len(node.results)) != (_kind(rival), rivals_place, len(rival.results)):
            return []
        mine, its = _arguments(node, self.flow), _arguments(rival, target)
        if list(mine) != list(its) or not _alike([*mine.values()], [*its.values()], operands, state.sizes):
            return []
        swapped = []
        if op_of(node) in _COMMUTATIVE and len(operands) == 2 and mine.get("alpha", 1) == 1:
            (a, x), (b, y) = operands
            swapped = [state.then([(a, y), (b, x)])] if a != b and x != y else []
        state.pending += operands
        return [*swapped, state]

    def _match(self, state: _State, target: Flow) -> Match:
        bound = {own: target.values[other] for own, other in state.bound.items()}
        inputs = [(given, bound[name]) for name, given in self.flow.inputs.items() if name in bound]
        inputs = [(given, value) for given, value in inputs if not is_literal(given)]
        places = {bound[name].name: k for k, name in enumerate(self.outputs) if name in self._roots}
        nodes = target.between((value.name for _, value in inputs), places)
        shapes = [pair for given, value in inputs for pair in zip(given.value.shape, value.shape, strict=True)]
        outputs = [(k, target.values[name]) for name, k in places.items()]
        return Match(inputs, outputs, nodes, can_agree(self.flow.graph, shapes, state.sizes))


def is_literal(given: Input) -> bool:
    """Whether it is a constant in the code, which a kernel may have built in."""
    return given.access.startswith("torch.tensor(")


def _kind(node: Node) -> str:
    is_reshape = op_of(node) in _VIEWS and not node.op.endswith(".dtype")
    return "view" if is_reshape else node.op.replace(".Scalar", ".Tensor")


def _arguments(node: Node, flow: Flow) -> dict[str, Any]:
    """Returns the arguments in one spelling. Those that the result's shape and dtype already say are left out."""
    if _kind(node) in ("view", "aten.expand.default", "aten._to_copy.default"):
        return {"self": {"tensor": tensors_of(node)[0]}}
    args = {name: value for name, value in node.args.items() if name not in _NO_VALUES}
    if operands := tensors_of(node):
        rank = max(len(flow.values[operands[0]].shape) + (op_of(node) == "unsqueeze"), 1)
        for name in args.keys() & {"dim", "dims"}:
            if isinstance(axes := args[name], int):
                args[name] = axes % rank
            elif isinstance(axes, list) and all(isinstance(axis, int) for axis in axes):
                args[name] = [axis % rank for axis in axes]
    return args


def _alike(own: Any, other: Any, operands: list[tuple[str, str]], sizes: list[Pair]) -> bool:
    """Compares two arguments. The tensors and the symbolic sizes in them are listed, to be compared later."""
    if isinstance(own, list) and isinstance(other, list):
        return len(own) == len(other) and all(_alike(a, b, operands, sizes) for a, b in zip(own, other, strict=True))
    if is_tensor(own) and is_tensor(other):
        operands.append((own["tensor"], other["tensor"]))
        return True
    pair: list[Any] = [each.get("size") if isinstance(each, dict) else each for each in (own, other)]
    if any(isinstance(each, dict) and "size" in each for each in (own, other)):
        if not all(isinstance(size, int | str) for size in pair):
            return False
        sizes.append((pair[0], pair[1]))
        return True
    return bool(own == other)
