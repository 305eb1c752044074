"""Folds an inference BatchNorm into the weights of the convolution or linear layer before it."""

from typing import Any

from agent_runtime.contracts.graph import Graph, Node, Value
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.compiler.passes.freezing import COMPARED_BYTES
from gpu_runner.compiler.passes.rewriting import NotApplicableError, Rewriter


def folded(graph: Graph) -> tuple[Graph, tuple[str, ...]]:
    return _Norms.everywhere(graph)


class _Norms(Rewriter):
    def rewritten(self, node: Node) -> tuple[Value, str]:
        if op_of(node) != "_native_batch_norm_legit_no_training":
            raise NotApplicableError
        x = self._value(node.args["input"])
        layer, args = self._producer(x), node.args
        if any(result and self.uses[result.name] for result in node.results[1:]):
            raise NotApplicableError
        if not isinstance(channels := x.shape[1], int) or 4 * channels > COMPARED_BYTES:
            raise NotApplicableError
        if op_of(layer) == "convolution" and not (layer.args["transposed"] and layer.args["groups"] > 1):
            weight_key, bias_key, axis, name = "weight", "bias", int(layer.args["transposed"]), "convolution"
        elif op_of(layer) == "addmm" and (layer.args["alpha"], layer.args["beta"]) == (1, 1):
            weight_key, bias_key, axis, name = "mat2", "self", 1, "product"
        else:
            raise NotApplicableError
        weight, each = self._fixed(layer.args[weight_key]), (channels,)
        variance = self._emit("add", each, self=self._fixed(args["running_var"]), other=args["eps"], alpha=1)
        scale = self._emit("rsqrt", each, self=variance)
        if args["weight"]:
            scale = self._emit("mul", each, self=scale, other=self._fixed(args["weight"]))
        before = self._fixed(layer.args[bias_key]) if layer.args[bias_key] else 0
        if isinstance(before, Value) and before.shape != each:
            raise NotApplicableError
        centred = self._emit("sub", each, self=before, other=self._fixed(args["running_mean"]), alpha=1)
        bias = self._emit("mul", each, self=centred, other=scale)
        bias = self._plus(bias, self._fixed(args["bias"])) if args["bias"] else bias
        spread = self._view(scale, (channels, *[1] * (len(weight.shape) - 1 - axis)))
        new = {weight_key: self._emit("mul", weight.shape, self=weight, other=spread), bias_key: bias}
        made = self._emit(op_of(layer), x.shape, **layer.args | new)
        self.made[-1] = self.made[-1].model_copy(update={"keywords": layer.keywords})
        return made, f"BatchNorm{self.place} is folded into the {name}'s weights"

    def _fixed(self, given: Any) -> Value:
        """Checks that a value is a weight, since folding what changes with every call costs more than it saves."""
        value = source = self._value(given)
        if source.name in self.producers and op_of(producer := self.producers[source.name]) == "permute":
            source = self._value(producer.args["self"])
        if value.dtype != "float32" or not any(i.value == source and not i.is_argument for i in self.graph.inputs):
            raise NotApplicableError
        return value
