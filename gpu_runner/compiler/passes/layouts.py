"""Chooses the layout of images: channels-last between convolutions, and eager's at the graph's edges.

A *turned* value has its channel axis moved to the end. The pass rewrites convolutions, and the operators around them,
to take and give turned values. Each old name becomes a permutation of its turned value, so any other reader gets a
view, which fusion turns into index arithmetic.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from gpu_runner.compiler.ir.convolution import Filter, gradient_blocking, gradient_tile, winograd_tile
from gpu_runner.compiler.ir.expr import KINDS
from gpu_runner.compiler.ir.index import of
from gpu_runner.compiler.ir.templates import LONGEST_DEPTH
from gpu_runner.compiler.lowering.lower import parse_size
from gpu_runner.compiler.lowering.nodes import is_tensor, map_leaves, op_of, tensors_of, uses_of
from gpu_runner.compiler.lowering.ops import elementwise
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.convolution_gradients import FILTER_GRADIENT
from gpu_runner.compiler.passes.rewriting import as_argument, live_nodes

TURNED = "~last"
"""This ends the name of a turned value."""
FEWEST_CHANNELS = 4
"""Vectors run along the output channels of a group, so fewer would leave most lanes idle."""
LARGEST_WINDOW = 1 << 19
"""A task copies all the floats that a window spans, which a wide dilation makes too many."""

_BATCH_NORM = "_native_batch_norm_legit_no_training"
_BATCH_NORMS_IN_TRAINING = (
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "native_batch_norm_backward",
)
_POOLS = ("max_pool2d_with_indices", "avg_pool2d", "avg_pool2d_backward")
_POOLS_BY_TAPS = ("max_pool_with_taps", "max_pool_gradient")
_FILTER_GRADIENTS = ("convolution_backward", "depthwise_filter_gradient")
_ALONG_AN_AXIS = ("cat", "slice", "split_with_sizes")
_POINTWISE = {*elementwise.OPS, "clone", "alias", "detach"}


class Choices(NamedTuple):
    templates: bool = True
    """Whether the C++ templates run the convolutions. Without them, only images that arrive turned stay so."""
    winograd: bool = False
    frozen: bool = False
    threads: int = 1


def with_channels_last(graph: Graph, choices: Choices) -> Graph:
    """Only the compiler can run the result, whose convolutions, pools and BatchNorms are not PyTorch's."""
    variants = tuple(with_channels_last(variant, choices) for variant in graph.variants)
    nodes = _Layouts(graph, choices).run() if _may_turn(graph) else graph.nodes
    return graph.model_copy(update={"nodes": nodes, "variants": variants})


def turned_values(graph: Graph) -> set[str]:
    """Names the values that would lie channels-last between a CPU's template kernels."""
    if not _may_turn(graph):
        return set()
    layouts = _Layouts(graph, Choices())
    layouts.run()
    return set(layouts.turned)


def _may_turn(graph: Graph) -> bool:
    """What `as_strided` gives depends on the layout."""
    is_wanted = any(op_of(node) == "convolution" or _needs_the_layout(node) for node in graph.nodes)
    return is_wanted and not any(op_of(node).startswith("as_strided") for node in graph.nodes)


def _needs_the_layout(node: Node) -> bool:
    """Returns whether the node is turned even with no convolution near. A sum for each channel is cut into chunks in a
    way that depends on where the channels are."""
    name, dims = op_of(node), node.args.get("dim")
    is_per_channel = name == "sum" and dims in ([0, 2], [0, 2, 3])
    return is_per_channel or name in _BATCH_NORMS_IN_TRAINING or name in _FILTER_GRADIENTS


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _are_numbers(*settings: Sequence[Any]) -> bool:
    return all(isinstance(number, int) for numbers in settings for number in numbers)


class _Layouts:
    def __init__(self, graph: Graph, choices: Choices) -> None:
        self.graph, self.choices = graph, choices
        self.producers = {result.name: node for node in graph.nodes for result in node.results if result}
        self.values = {given.value.name: given.value for given in graph.inputs}
        self.values |= {result.name: result for node in graph.nodes for result in node.results if result}
        self.uses, self.made = uses_of(graph), list[Node]()
        self.examples = {symbol.name: of(symbol.example) for symbol in graph.symbols}
        self.turned: dict[str, Value] = {}
        """The values that lie channels-last, by their old names."""

    def run(self) -> tuple[Node, ...]:
        chosen = self._chosen()
        if not chosen and not any(map(self._is_filter_gradient, self.graph.nodes)):
            return self.graph.nodes
        arriving = chosen & self._arriving_turned()
        for node in self.graph.nodes:
            self.node, result = node, next(filter(None, node.results), None)
            reads_turned = any(name in self.turned or name in arriving for name in tensors_of(node))
            if not result:
                self.made.append(node)
            elif self._is_filter_gradient(node) and (reads_turned or op_of(node) == "convolution_backward"):
                self._filter_gradient(result)
            elif result.name in chosen and self._is_suitable(node):
                self._convolution(result)
            elif reads_turned and self._is_channel_sum(node):
                self._channel_sum(result)
            elif reads_turned and result.name in chosen and self._can_turn(node):
                self._turn(result)
            else:
                self.made.append(node)
        return live_nodes(self.graph, self.made)

    def _chosen(self) -> set[str]:
        """Returns the values of the regions that gain from being turned. A region is what convolutions and the
        operators that suit any layout connect. A lone convolution would spend its gain on two transpositions, unless
        its neighbours are channels-last already, or it cuts an image into patches."""
        leaders: dict[str, str] = {}

        def leader(name: str) -> str:
            while (above := leaders.setdefault(name, name)) != name:
                leaders[name], name = leaders[above], above
            return name

        arriving, convolutions, followers = self._arriving_turned(), list[str](), list[str]()
        votes = Counter(dict.fromkeys(arriving, 1))
        for node in self.graph.nodes:
            results = [result for result in node.results if result]
            followers += tensors_of(node) if _needs_the_layout(node) else ()
            if self._is_suitable(node):
                linked, window = [node.args["input"]["tensor"]], self._value(node.args["weight"]).shape[2:]
                is_patches = list(window) == per_axis(node.args["stride"], len(window)) and set(window) != {1}
                votes[results[0].name] += 1 + is_patches
                convolutions.append(results[0].name)
            elif self._can_turn(node) or op_of(node).startswith("upsample"):
                linked = [name for name in tensors_of(node) if len(self.values[name].shape) == len(results[0].shape)]
            else:
                if op_of(node) == "permute" and self._order(node) == _to_last(len(results[0].shape)):
                    votes[node.args["self"]["tensor"]] += 1
                continue
            for name in (*linked, *(result.name for result in results[1:])):
                if name in self.producers or name in votes:  # Each reader of another input transposes it anew.
                    leaders[leader(name)] = leader(results[0].name)
        totals = Counter(leader(name) for name in votes.elements())
        gaining = {leader(name) for name in convolutions if totals[leader(name)] > 1}
        gaining |= set(map(leader, followers)) & set(map(leader, arriving))
        return {name for name in self.values if leader(name) in gaining}

    def _arriving_turned(self) -> set[str]:
        """Returns the inputs and the permutations whose channels are adjacent in memory."""
        strided = (given for given in self.graph.inputs if given.strides and len(given.strides) in (3, 4))
        found = {given.value.name for given in strided if given.strides and given.strides[1] == 1}
        permutations = (node for node in self.graph.nodes if op_of(node) == "permute")
        found |= {r.name for n in permutations if (r := n.results[0]) and self._order(n) == _to_first(len(r.shape))}
        return {name for name in found if self.values[name].shape[1:2] != (1,)}

    def _is_suitable(self, node: Node) -> bool:
        """Returns whether the node is a convolution that the channels-last template does well."""
        if node.op != "aten.convolution.default" or not self._is_image(node) or not (own := self._filter(node)):
            return False
        gaps, steps = ((1, *self._settings(node)[key])[-2:] for key in ("dilation", "stride"))
        if node.args["transposed"] and not own.depthwise and 1 < steps[0] <= own.taps[0] // 2:
            return False  # Every phase has several rows of taps, which only the template for any layout transforms.
        spans = ((n - 1) * gap + 1 for n, gap in zip(own.taps, gaps, strict=True))
        return (
            own.outputs >= FEWEST_CHANNELS
            and own.inputs * math.prod(own.taps) <= LONGEST_DEPTH
            and own.inputs * math.prod(spans) <= LARGEST_WINDOW
        )

    def _is_filter_gradient(self, node: Node) -> bool:
        """Returns whether the node only computes a filter's gradient, and the template does that well."""
        if op_of(node) not in _FILTER_GRADIENTS or node.args["output_mask"] != [False, True, False]:
            return False
        own = None if node.args["transposed"] or not self._is_image(node) else self._filter(node)
        return bool(own and (own.groups == 1 or own.outputs >= FEWEST_CHANNELS))

    def _filter(self, node: Node) -> Filter | None:
        """Returns None unless the templates can take the node's dtype and settings."""
        args, shape = node.args, self._value(node.args["weight"]).shape
        is_fixed = _are_numbers(shape, args["stride"], args["padding"], args["dilation"], [args["groups"]])
        if not (self.choices.templates and is_fixed and self._are_floats(node)):
            return None
        return Filter.of(list(map(int, shape)), args["groups"], args["transposed"])

    def _settings(self, node: Node) -> dict[str, Any]:
        rank = len(self._value(node.args["weight"]).shape) - 2
        return {key: per_axis(node.args[key], rank) for key in ("stride", "padding", "dilation")}

    def _may_transform(self, node: Node) -> bool:
        return self.choices.winograd and all(step == 1 for step in (*node.args["stride"], *node.args["dilation"]))

    def _is_channel_sum(self, node: Node) -> bool:
        if op_of(node) != "sum" or not _needs_the_layout(node):
            return False
        return len(self._value(node.args["self"]).shape) == len(node.args["dim"]) + 1

    def _is_image(self, node: Node) -> bool:
        result = next(filter(None, node.results), None)
        if not (result and node.op.startswith(("aten.", "fusewright.")) and len(result.shape) in (3, 4)):
            return False
        values = [result, *(self.values[name] for name in tensors_of(node))]
        return not any(0 in value.shape or value.device for value in values)

    def _are_floats(self, node: Node) -> bool:
        return all(self.values[name].dtype == "float32" for name in tensors_of(node))

    def _can_turn(self, node: Node) -> bool:
        if not self._is_image(node) or not tensors_of(node):
            return False
        name, args, (result, *others) = op_of(node), node.args, node.results
        if not result:
            return False
        if name in _BATCH_NORMS_IN_TRAINING:
            return bool(args.get("training", True)) and all(self.values[own].dtype in KINDS for own in tensors_of(node))
        if name in _POOLS_BY_TAPS:
            return len(result.shape) == len(args["kernel_size"]) + 2
        if name == _BATCH_NORM or name in _POOLS:
            is_plain = self._are_floats(node) and not any(other and self.uses[other.name] for other in others)
            settings = (args.get(key) or () for key in ("kernel_size", "stride", "padding", "dilation"))
            return is_plain and (name == _BATCH_NORM or (len(result.shape) == 4 and _are_numbers(*settings)))
        if name == "view":
            return "size" in args and self._value(args["self"]).shape == result.shape
        return name in _POINTWISE or name in _ALONG_AN_AXIS or name == "constant_pad_nd"

    def _turn(self, result: Value) -> None:
        node, name, rank = self.node, op_of(self.node), len(result.shape)
        if name == _BATCH_NORM:
            return self._batch_norm(result)
        if name == "view":
            return self._give(result, self._last(node.args["self"], rank))

        def turned(leaf: Any) -> Any:
            return {"tensor": self._last(leaf, rank).name} if is_tensor(leaf) else leaf

        is_norm = name in _BATCH_NORMS_IN_TRAINING
        images = {key: node.args[key] for key in ("grad_out", "input") if key in node.args} if is_norm else node.args
        op, args = node.op, node.args | {key: map_leaves(arg, turned) for key, arg in images.items()}
        if name in (*_POOLS, *_POOLS_BY_TAPS, *_BATCH_NORMS_IN_TRAINING):
            op, args["channels_last"] = f"fusewright.{name}.channels_last", True
        elif name in _ALONG_AN_AXIS:
            args["dim"] = _to_first(rank)[args["dim"]]
        elif name == "constant_pad_nd":
            pad = [*args["pad"], *[0] * (2 * rank - len(args["pad"]))]  # It lists the last axis first.
            args["pad"] = [*pad[-4:-2], *pad[:-4], *pad[-2:]]
        olds = [result] if name in _POOLS or is_norm else [old for old in node.results if old]
        news = {old.name: self._moved(old) for old in olds}
        results = tuple(old and news.get(old.name, old if is_norm else None) for old in node.results)
        self.made.append(node.model_copy(update={"op": op, "args": args, "results": results}))
        for old in olds:
            self._give(old, news[old.name])
        return None

    def _convolution(self, result: Value) -> None:
        args, rank = self.node.args | self._settings(self.node), len(result.shape)
        args |= {"channels_last": True, "pads_with_zeros": False}
        pad = self.producers.get(args["input"]["tensor"])
        if pad and self._is_margin(pad, rank) and not any(args["padding"]) and not args["transposed"]:
            before = [0] * (rank - 2 - len(pad.args["pad"]) // 2) + pad.args["pad"][-2::-2]
            args |= {"input": pad.args["self"], "padding": before, "pads_with_zeros": True}
        own, shape, frozen = self._filter(self.node), self._example(result), self.choices.frozen
        assert own
        if self._may_transform(self.node) and not own.depthwise:
            weight = (own.groups * own.outputs, own.inputs, *own.taps)
            is_differentiated = self.graph.is_forward_half or self.graph.training is not None
            own = own._replace(tile=winograd_tile(shape, weight, own.groups, frozen, is_differentiated))
        args |= {"tile": list(own.tile), "prepared_by_tasks": not frozen and own.is_prepared_by_tasks(shape)}
        args |= {"input": self._last(args["input"], rank), "bias": None}
        moved = self._moved(result)
        if bias := self.node.args["bias"]:
            sums = self._emit("fusewright.convolution.channels_last", self._part(moved, "sums"), **args)
            self._give(result, self._emit("aten.add.Tensor", moved, self=sums, other=bias, alpha=1))
        else:
            self._give(result, self._emit("fusewright.convolution.channels_last", moved, **args))

    def _filter_gradient(self, result: Value) -> None:
        """The template copies both images as it goes, so it takes any layout."""
        node, own, rank = self.node, self._filter(self.node), len(result.shape)
        assert own
        shape = self._example(self._value(node.args["grad_output"]))
        blocking = gradient_blocking(own, shape, self.choices.threads)
        tile = gradient_tile(own, shape, blocking) if self._may_transform(node) else (1, 1)
        images = {key: self._last(node.args[key], rank) for key in ("grad_output", "input")}
        args: dict[str, Any] = node.args | self._settings(node) | images
        args |= {"tile": list(tile), "blocking": list(blocking)}
        if blocking.slices == 1:
            self._emit(FILTER_GRADIENT, result, **args)
            return
        parts = self._emit(FILTER_GRADIENT, self._part(result, "parts", (blocking.slices, *result.shape)), **args)
        self._emit("aten.sum.dim_IntList", result, self=parts, dim=[0], keepdim=False)

    def _channel_sum(self, result: Value) -> None:
        args, rank = self.node.args, len(self.node.args["dim"]) + 1
        image, sums = self._last(args["self"], rank), self._part(result, "sums")
        sums = sums.model_copy(update={"shape": image.shape[-1:]})
        args = args | {"self": {"tensor": image.name}, "dim": list(range(rank - 1)), "keepdim": False}
        self.made.append(self.node.model_copy(update={"args": args, "results": (sums,)}))
        self._emit("aten.view.default", result, self=sums, size=list(map(as_argument, result.shape)))

    @staticmethod
    def _is_margin(node: Node, rank: int) -> bool:
        """Returns whether the node only puts zeros around an image, which a convolution can do as it reads."""
        if op_of(node) != "constant_pad_nd" or node.args["value"] != 0 or not _are_numbers(node.args["pad"]):
            return False
        return len(node.args["pad"]) <= 2 * (rank - 2) and all(count >= 0 for count in node.args["pad"])

    def _batch_norm(self, result: Value) -> None:
        """It is a scale and a shift for each channel, as in eager."""
        args, moved, each = self.node.args, self._moved(result), result.shape[1:2]

        def step(op: str, name: str, /, **given: Any) -> Value:
            return self._emit(op, self._part(result, name, each), **given)

        variance = step("aten.add.Tensor", "variance", self=args["running_var"], other=args["eps"], alpha=1)
        scale = step("aten.rsqrt.default", "gain", self=variance)
        if args["weight"]:
            scale = step("aten.mul.Tensor", "scale", self=scale, other=args["weight"])
        centre = step("aten.mul.Tensor", "centre", self=args["running_mean"], other=scale)
        if args["bias"]:
            shift = step("aten.sub.Tensor", "shift", self=args["bias"], other=centre, alpha=1)
        else:
            shift = step("aten.neg.default", "shift", self=centre)
        x = self._last(args["input"], len(result.shape))
        scaled = self._emit("aten.mul.Tensor", self._part(moved, "scaled"), self=x, other=scale)
        self._give(result, self._emit("aten.add.Tensor", moved, self=scaled, other=shift, alpha=1))

    def _last(self, argument: dict[str, str], rank: int) -> Value:
        """Returns an operand turned, after broadcasting it to `rank` axes. If it does not lie so, that is a view."""
        value = self._value(argument)
        if not value.shape:
            return value
        if len(value.shape) < rank:
            shape = (1,) * (rank - len(value.shape)) + value.shape
            full = self._part(value, f"rank{rank}", shape)
            value = self._once("aten.view.default", full, self=value, size=list(map(as_argument, shape)))
        if value.name in self.turned:
            return self.turned[value.name]
        return self._once("aten.permute.default", self._moved(value), self=value, dims=_to_last(rank))

    def _give(self, old: Value, turned: Value) -> None:
        self.turned[old.name] = turned
        self._emit("aten.permute.default", old, self=turned, dims=_to_first(len(old.shape)))

    def _once(self, op: str, result: Value, /, **args: Any) -> Value:
        return result if result.name in self.values else self._emit(op, result, **args)

    def _emit(self, op: str, result: Value, /, **args: Any) -> Value:
        given = {key: {"tensor": arg.name} if isinstance(arg, Value) else arg for key, arg in args.items()}
        self.values[result.name] = result
        self.made.append(Node(op=op, args=given, results=(result,), line=self.node.line, file=self.node.file))
        return result

    @staticmethod
    def _moved(value: Value) -> Value:
        shape = tuple(value.shape[axis] for axis in _to_last(len(value.shape)))
        return value.model_copy(update={"name": value.name + TURNED, "shape": shape})

    @staticmethod
    def _part(value: Value, name: str, shape: tuple[Size, ...] | None = None) -> Value:
        return value.model_copy(update={"name": f"{value.name}~{name}", "shape": shape or value.shape})

    @staticmethod
    def _order(permutation: Node) -> list[int]:
        return [axis % len(permutation.args["dims"]) for axis in permutation.args["dims"]]

    def _value(self, argument: dict[str, str]) -> Value:
        return self.values[argument["tensor"]]

    def _example(self, value: Value) -> list[int]:
        return [parse_size(size, self.examples).example for size in value.shape]
