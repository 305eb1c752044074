"""Writes a traced layer as a problem file that needs only torch. It holds the weights' shapes, and not the weights."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from agent_runtime.errors import NoKernelError
from fusewright.model.calls import ValueStats
from fusewright.model.layers.sizes import BATCH, LENGTH
from fusewright.model.layers.tracing import Argument, Trace
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.ir.names import Names
from gpu_runner.problem.results import tuple_text

LONGEST_LITERAL = 256
_INFIX: dict[Any, str] = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//"}
_INFIX |= {operator.mod: "%", operator.truediv: "/"}


class ProblemText:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.given = [argument for argument in trace.arguments if argument.node.users]
        if not self.given:
            raise NoKernelError("it reads none of its inputs")
        fresh = Names(["aten", "nn", "training", "forward", "refresh", BATCH, LENGTH, *dir(nn.Module)])
        self.names = {given.node: fresh.new(_hint(given, k)) for k, given in enumerate(self.given)}
        self.weights = tuple(fresh.new(name) for name, _ in trace.weights.values())
        self.names |= {node: f"self.{name}" for node, name in zip(trace.weights, self.weights, strict=True)}
        self.names |= {node: fresh.new(node.name) for node in (*trace.literals, *trace.nodes)}

    def __str__(self) -> str:
        trace = self.trace
        sizes = [f"{name} = {example}" for name, example in sorted(trace.sizes.examples.items())]
        if LENGTH in trace.sizes.ranges:
            least, most = trace.sizes.ranges[LENGTH]
            sizes.append(f"# @hint: {LENGTH} in range({least}, {(most or 0) + 1})")
        parts = [
            f'"""{type(trace.use.layer).__name__}, as a model calls it."""'.replace("\\", ""),
            "import torch\nfrom torch import nn",
            "\n".join(["aten = torch.ops.aten", *sizes]),
            "\nclass Model(nn.Module):\n" + _block("def __init__(self):", ["super().__init__()", *self._weights()], 1),
            _block(f"def forward(self, {', '.join(self.names[a.node] for a in self.given)}):", self._forward(), 1),
            "\n" + _block("def get_inputs():", ["return [", *(f"    {self._input(a)}," for a in self.given), "]"], 0),
            "\n" + _block("def get_init_inputs():", ["return []"], 0),
        ]
        return "\n\n".join(parts) + "\n"

    def _weights(self) -> list[str]:
        lines = []
        for name, (_, weight) in zip(self.weights, self.trace.weights.values(), strict=True):
            is_trained = isinstance(weight, nn.Parameter) and weight.is_floating_point()
            drawn = _drawn(list(weight.shape), weight.dtype, ValueStats.of(weight), keeps_sign=not is_trained)
            if not weight.is_contiguous():
                layout = f"{tuple(weight.shape)}, {weight.stride()}, dtype={weight.dtype}"
                drawn = f"torch.empty_strided({layout}).copy_({drawn})"
            buffer = f'self.register_buffer("{name}", {drawn})'
            lines.append(f"self.{name} = nn.Parameter({drawn})" if is_trained else buffer)
        return lines

    def _input(self, given: Argument) -> str:
        assert given.seen.values
        sizes = [given.sizes[axis] for axis in given.order or range(len(given.sizes))]
        return _drawn(sizes, given.seen.dtype, given.seen.values, keeps_sign=True)

    def _forward(self) -> list[str]:
        lines = [
            f"{self.names[given.node]} = {turned}"
            for given in self.given
            if (turned := permuted(self.names[given.node], undone(given.order or ()))) != self.names[given.node]
        ]
        for node, tensor in self.trace.literals.items():
            if tensor.numel() > LONGEST_LITERAL:
                raise NoKernelError(f"it builds a tensor from more than {LONGEST_LITERAL} numbers")
            lines.append(f"{self.names[node]} = torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})")
        lines += [f"{self.names[node]} = {self._call(node)}" for node in self.trace.nodes]
        outputs = [f"{permuted(self.names[node], order)}.contiguous()" for node, order in self.trace.outputs]
        return [*lines, f"return [{', '.join(outputs)}]"]

    def _call(self, node: Node) -> str:
        target, args = node.target, [self._value(arg) for arg in node.args]
        if target is operator.getitem:
            return f"{args[0]}[{args[1]}]"
        if target in _INFIX:
            return f"{args[0]} {_INFIX[target]} {args[1]}"
        if target is torch.ops.aten.sym_size.int:
            return f"{args[0]}.shape[{args[1]}]"
        if target is torch.ops.aten.lift_fresh_copy.default:
            return f"{args[0]}.clone()"
        if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
            raise NoKernelError(f"it calls {getattr(target, '__name__', target)}, which is not one of ATen's operators")
        args += [f"{name}={self._value(value)}" for name, value in node.kwargs.items()]
        return f"{str(target).removesuffix('.default')}({', '.join(args)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, torch.device):
            own = next((given for given in self.given if given.seen.device.type == value.type), None)
            return f"{self.names[own.node]}.device" if own else f"torch.device({value.type!r})"
        if isinstance(value, torch.memory_format | torch.layout):
            return str(value)
        if (text := literal(value)) is None:
            raise NoKernelError(f"it passes a {type(value).__name__} to an operator")
        return text


def _hint(given: Argument, position: int) -> str:
    keyword = re.match(r"kwargs\['(\w+)'\]", given.path)
    if keyword and position:
        return keyword[1]
    return "xyz"[position] if position < 3 else "given"


def _block(head: str, lines: Sequence[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in [head, *("    " + line for line in lines)])


def _drawn(sizes: Sequence[Any], dtype: torch.dtype, values: ValueStats, keeps_sign: bool) -> str:
    """Returns code that draws such a tensor. With two digits the text is repeatable, so earlier kernels are found."""
    shape = tuple_text(sizes)
    if dtype == torch.bool:
        return f"torch.ones({shape}, dtype=torch.bool)"
    if not dtype.is_floating_point:
        return f"torch.randint({int(values.low)}, {int(values.high) + 1}, {shape}, dtype={dtype})"
    spread = values.spread or abs(values.mean) / 8 or 1
    if keeps_sign and values.low >= 0:  # It may be a variance, or have its logarithm taken.
        text = f"(torch.rand({shape}) + {0.5 if values.low else 0}) * {values.mean or 1:.2g}"
    else:
        text = f"torch.randn({shape}) * {spread:.2g}"
        if abs(values.mean) > spread / 4:
            text += f" + {values.mean:.2g}"
    return text if dtype == torch.float32 else f"({text}).to({dtype})"


def undone(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(tensor: str, order: Sequence[int]) -> str:
    return tensor if list(order) == sorted(order) else f"{tensor}.permute({', '.join(map(str, order))})"
