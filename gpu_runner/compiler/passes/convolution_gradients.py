"""Splits `convolution_backward` into operators that the compiler has kernels for.

The input's gradient is the transposed convolution with the same weights, and the bias's is a sum. The filter's stays a
`convolution_backward` of its own, which `layouts.py` gives to a template kernel where one fits.
"""

import math
from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Size, Value
from gpu_runner.compiler.ir.expr import HALVES
from gpu_runner.compiler.lowering.ops.call import per_axis
from gpu_runner.compiler.passes.rewriting import as_argument

FILTER_GRADIENT = "fusewright.convolution_backward.channels_last"
"""The operator that stands for the template kernel."""
MOST_SUMMED_TAPS = 9
"""A depthwise filter of up to this many taps has a formula for its gradient, with a running sum for each."""


def with_convolution_gradients_split(graph: Graph, templates: bool, native_bfloat16: bool) -> Graph:
    """Without `templates`, only small depthwise convolutions are split. The library does the others best whole."""
    values = {given.value.name: given.value for given in graph.inputs}
    values |= {result.name: result for node in graph.nodes for result in node.results if result}
    dtypes = ["float32", "float16", *([] if native_bfloat16 else ["bfloat16"])]
    nodes = []
    for node in graph.nodes:
        split = _Split(node, values) if node.op == "aten.convolution_backward.default" else None
        is_ours = split and split.is_plain and (split.has_formulas or (templates and split.image.dtype in dtypes))
        nodes += split.nodes() if split and is_ours else [node]
    variants = tuple(with_convolution_gradients_split(other, templates, native_bfloat16) for other in graph.variants)
    return graph.model_copy(update={"nodes": tuple(nodes), "variants": variants})


class _Split:
    def __init__(self, node: Node, values: dict[str, Value]) -> None:
        self.node, self.args, self.made = node, node.args, list[Node]()
        self.upstream, self.image, self.weight = (
            values[node.args[key]["tensor"]] for key in ("grad_output", "input", "weight")
        )
        rank = len(self.weight.shape) - 2
        self.settings = {key: per_axis(node.args[key], rank) for key in ("stride", "padding", "dilation")}
        self.output_padding = per_axis(node.args["output_padding"], rank)

    @property
    def is_plain(self) -> bool:
        numbers = [self.args["groups"], *self.output_padding, *(n for each in self.settings.values() for n in each)]
        tensors = self.upstream, self.image, self.weight
        if not all(isinstance(number, int) for number in (*numbers, *self.weight.shape[2:])):
            return False
        # With an output padding of a whole stride, a convolution of the upstream gradient would be too long.
        fits = all(extra < step for extra, step in zip(self.output_padding, self.settings["stride"], strict=True))
        is_ours = self.image.dtype in ("float32", *HALVES) and not any(0 in t.shape or t.device for t in tensors)
        return fits and is_ours and all(tensor.dtype == self.image.dtype for tensor in tensors)

    @property
    def has_formulas(self) -> bool:
        channels, each, *taps = self.weight.shape
        return (channels, each) == (self.args["groups"], 1) and math.prod(map(int, taps)) <= MOST_SUMMED_TAPS

    def nodes(self) -> list[Node]:
        """The filter's gradient comes first, so that the input's is next to its reader, which may be its epilogue."""
        wanted = zip(self.node.results, self.args["output_mask"], strict=True)
        image, weight, bias = (result if is_wanted else None for result, is_wanted in wanted)
        if bias:
            dims = [0, *range(2, len(self.upstream.shape))]
            self._emit("aten.sum.dim_IntList", (bias,), self=self.upstream, dim=dims, keepdim=False)
        if weight:
            self._filter_gradient(weight)
        if image:
            self._image_gradient(image)
        return self.made

    def _image_gradient(self, result: Value) -> None:
        axes = range(len(self.output_padding))
        extra = [0 if self.args["transposed"] else as_argument(self._unreached(axis)) for axis in axes]
        self._emit(
            "aten.convolution.default",
            (result,),
            input=self.upstream,
            weight=self.weight,
            bias=None,
            **self.settings,
            transposed=not self.args["transposed"],
            output_padding=extra,
            groups=self.args["groups"],
        )

    def _unreached(self, axis: int) -> Size:
        """Counts the positions at the end of the padded input that the last window leaves out."""
        stride, padding, dilation = (each[axis] for each in self.settings.values())
        size, out = self.image.shape[2 + axis], self.upstream.shape[2 + axis]
        rest = stride + 2 * padding - dilation * (int(self.weight.shape[2 + axis]) - 1) - 1
        if isinstance(size, int) and isinstance(out, int):
            return size - stride * out + rest
        return f"({size}) - {stride}*({out}) + ({rest})"

    def _filter_gradient(self, result: Value) -> None:
        """A transposed convolution's is an ordinary one's, with the two images swapped."""
        upstream, image = (self.image, self.upstream) if self.args["transposed"] else (self.upstream, self.image)
        args = self.args | self.settings | {"grad_output": upstream, "input": image, "bias_sizes": None}
        args |= {"transposed": False, "output_padding": [0] * len(self.output_padding)}
        args["output_mask"] = [False, True, False]
        if self.has_formulas:
            self._emit("fusewright.depthwise_filter_gradient.default", (result,), **args)
        elif result.dtype == "float32":
            self._emit(self.node.op, (None, result, None), **args)
        else:  # With no instructions for half precision, the library is many times slower than a cast and float32.
            for key, value in (("grad_output", upstream), ("input", image), ("weight", self.weight)):
                args[key] = self._cast(value, _as_float(value, f"{result.name}~{key}"))
            self._emit(self.node.op, (None, wide := _as_float(result, f"{result.name}~float"), None), **args)
            self._cast(wide, result)

    def _cast(self, value: Value, result: Value) -> Value:
        self._emit("aten._to_copy.default", (result,), self=value, dtype={"torch": result.dtype})
        return result

    def _emit(self, op: str, results: tuple[Value | None, ...], /, **args: Any) -> None:
        given = {key: {"tensor": arg.name} if isinstance(arg, Value) else arg for key, arg in args.items()}
        changes = {"op": op, "args": given, "results": results, "returns_many": len(results) > 1}
        self.made.append(self.node.model_copy(update=changes))


def _as_float(value: Value, name: str) -> Value:
    return value.model_copy(update={"name": name, "dtype": "float32"})
