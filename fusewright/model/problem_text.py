"""Writes a piece of a graph as a problem file. It holds the weights' shapes, and not the weights."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from agent_runtime.contracts.graph import Size, Symbol, Value
from agent_runtime.errors import NoKernelError
from fusewright.backend.kept.printing import statement
from fusewright.backend.kept.replacing import Piece
from gpu_runner.compiler.ir.names import Names
from gpu_runner.compiler.lowering.nodes import op_of
from gpu_runner.problem.results import tuple_text

SAMPLED, USUAL_LENGTH = 4096, 512
"""A tensor's mean and spread come from this many elements. A dynamic size is served up to this, or twice its own."""


class ProblemText:
    def __init__(self, piece: Piece, symbols: Sequence[Symbol]) -> None:
        if not piece.arguments:
            raise NoKernelError("it reads nothing but weights")
        self.piece, fresh = piece, Names(["aten", "nn"])
        self.weights = [f"weight{k}" for k in range(1, len(piece.weights) + 1)]
        self._names = {value.name: f"x{k}" for k, value in enumerate(piece.arguments, 1)}
        self._names |= {value.name: f"self.{name}" for value, name in zip(piece.weights, self.weights, strict=True)}
        self._names |= {r.name: fresh.new(op_of(node)) for node in piece.nodes for r in node.results if r}
        self._body = [statement(node, self._names, "x1.device") for node in piece.nodes]
        self._body.append(f"return [{', '.join(f'{self._names[v.name]}.contiguous()' for v in piece.outputs)}]")
        shapes = [(value.dtype, value.shape) for value in (*piece.arguments, *piece.weights)]
        self.key = repr((shapes, self._body))
        """Pieces with the same key can share a kernel."""
        self._symbols = [symbol for symbol in symbols if _mentions(self.key, symbol)]
        self._least = {s.name: s.least for s in self._symbols}
        self._most = {s.name: min(s.most or 2**62, max(USUAL_LENGTH, 2 * s.example)) for s in self._symbols}

    @property
    def identity(self) -> str:
        """This is all that the file says, apart from the values of its tensors."""
        return repr((self.key, [symbol.example for symbol in self._symbols], self._least, self._most))

    @property
    def limits(self) -> list[list[int]]:
        return [
            [k, axis, _value(size, self._least), _value(size, self._most)] for k, axis, size in self._dynamic_axes()
        ]

    def source(self, tensors: Mapping[str, Tensor]) -> str:
        """Prints the file. `tensors` has real values of the piece's inputs, of which only a summary is printed."""
        piece, sizes = self.piece, ["aten = torch.ops.aten"]
        for symbol in self._symbols:
            hint = f"# @hint: {symbol.name} in range({symbol.least}, {self._most[symbol.name]})"
            sizes += [f"{symbol.name} = {symbol.example}", hint]
        weights = [
            f"{self._names[v.name]} = nn.Parameter({_drawn(v, tensors[v.name], False)}, requires_grad=False)"
            for v in piece.weights
        ]
        inputs = [f"    {_drawn(value, tensors[value.name], True)}," for value in piece.arguments]
        read_off = [self._read_off(s) for s in self._symbols if _mentions("\n".join(self._body), s)]
        arguments = ", ".join(self._names[value.name] for value in piece.arguments)
        parts = [
            '"""What one kernel of a compiled model computes."""',
            "import torch\nfrom torch import nn",
            "\n".join(sizes),
            "\nclass Model(nn.Module):\n" + _block("def __init__(self):", ["super().__init__()", *weights], 1),
            _block(f"def forward(self, {arguments}):", [*read_off, *self._body], 1),
            "\n" + _block("def get_inputs():", ["return [", *inputs, "]"], 0),
            "\n" + _block("def get_init_inputs():", ["return []"], 0),
        ]
        return "\n\n".join(parts) + "\n"

    def _dynamic_axes(self) -> Iterator[tuple[int, int, str]]:
        for k, value in enumerate(self.piece.arguments):
            yield from ((k, axis, size) for axis, size in enumerate(value.shape) if isinstance(size, str))

    def _read_off(self, symbol: Symbol) -> str:
        """Prints how `forward` gets a symbol from the first size that is linear in it."""
        for k, axis, size in self._dynamic_axes():
            if [other for other in self._symbols if _mentions(size, other)] == [symbol]:
                start, second, third = (_value(size, {symbol.name: n}) for n in range(3))
                if (step := second - start) == third - second:
                    found = f"(x{k + 1}.shape[{axis}] - {start})" if start else f"x{k + 1}.shape[{axis}]"
                    return f"{symbol.name} = {found}" + (f" // {step}" if step != 1 else "")
        raise NoKernelError("it uses a size that none of its inputs has")


def _mentions(text: str, symbol: Symbol) -> bool:
    return bool(re.search(rf"\b{symbol.name}\b", text))


def _value(size: Size, symbols: Mapping[str, int]) -> int:
    """Evaluates a size, whose text is the compiler's own."""
    return int(eval(str(size), {}, symbols))


def _block(head: str, lines: Sequence[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in [head, *("    " + line for line in lines)])


def _drawn(value: Value, real: Tensor, keeps_sign: bool) -> str:
    """Returns code that draws such a tensor. With two digits the text is repeatable, so earlier kernels are found."""
    shape, flat = tuple_text(value.shape), real.detach().reshape(-1)
    if real.dtype == torch.bool:
        return f"torch.ones({shape}, dtype=torch.bool)"
    if not real.is_floating_point():
        return f"torch.randint({int(flat.min())}, {int(flat.max()) + 1}, {shape}, dtype={real.dtype})"
    sample = flat[:: len(flat) // SAMPLED | 1].double()
    sample = sample[sample.abs() < 1e30]  # Masks are made of infinities, or nearly.
    mean, spread, low = (
        map(float, (sample.mean(), sample.std(correction=0), sample.min())) if len(sample) else (0, 1, -1)
    )
    if keeps_sign and low >= 0:  # It may be a variance, or have its logarithm taken.
        text = f"(torch.rand({shape}) + {0.5 if low else 0}) * {mean or 1:.2g}"
    else:
        spread = spread or abs(mean) / 8 or 1
        text = f"torch.randn({shape}) * {spread:.2g}" + (f" + {mean:.2g}" if abs(mean) > spread / 4 else "")
    return text if real.dtype == torch.float32 else f"({text}).to({real.dtype})"
