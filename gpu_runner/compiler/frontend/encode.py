"""Encodes an exported program as the fields of a `Graph`, which is plain data."""

import math
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_map_only, tree_unflatten

from agent_runtime.contracts.graph import Alias, Input, Size, Symbol
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import attribute_path, literal
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.layouts import Layout
from gpu_runner.compiler.frontend.nodes import NodeEncoder, tensor_literal
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.problem.cases import resized
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import dtype_name


class NeedsFixedShapesError(UnknownSizeError):
    """The graph's dynamic sizes obey conditions that a kernel cannot state."""


class Encoder(NodeEncoder):
    def __init__(self, program: ExportedProgram, inputs: list[Any], paths: list[str], settings: Guards) -> None:
        self.program, self.inputs, self.settings = program, inputs, settings
        self.placeholders = {n.name: n for n in program.graph.nodes if n.op == "placeholder"}
        specs = [s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
        arguments = [s.arg.name for s in specs if isinstance(self.placeholders[s.arg.name].meta.get("val"), Tensor)]
        self.paths = dict(zip(arguments, paths, strict=True))
        self.symbols: dict[sympy.Symbol, Symbol] = {}
        self.leading: list[str | None] = []
        for name, example in zip(arguments, tensors_in(inputs), strict=True):
            shape = self.placeholders[name].meta["val"].shape
            self.leading.append(self._symbol(shape[0], len(example)) if shape else None)

    def _symbol(self, size: Any, example: int) -> str | None:
        if not isinstance(size, torch.SymInt) or not (symbol := size.node.expr).is_Symbol:
            if (isinstance(size, torch.SymInt) and size.node.expr.free_symbols) or int(size) != example:
                raise NeedsFixedShapesError
            return None
        if symbol not in self.symbols:
            shapes = size.node.shape_env
            bounds = shapes.var_to_range[symbol]
            most = int(bounds.upper) if bounds.upper < 2**62 else None
            name = f"batch{len(self.symbols) + 1 if self.symbols else ''}"
            self.symbols[symbol] = Symbol(name=name, example=example, least=max(int(bounds.lower), 2), most=most)
            for guard in shapes.guards:
                if shapes._maybe_evaluate_static(shapes.replace(guard.expr), axioms=()) is not sympy.true:
                    raise NeedsFixedShapesError
        if self.symbols[symbol].example != example:
            raise NeedsFixedShapesError
        return self.symbols[symbol].name

    def resized_inputs(self, sizes: Mapping[str, int]) -> list[Any]:
        leading = (name or "" for name in self.leading)
        return list(
            tree_map_only(Tensor, lambda t: resized(t, sizes[n]) if (n := next(leading)) in sizes else t, self.inputs)
        )

    def fields(self, layouts: list[Layout], traced: list[Tensor]) -> dict[str, Any]:
        """Encodes the program. `layouts` are those of eager's outputs, and `traced` are the outputs before
        decomposition, after which none is a view of an input."""
        signature = self.program.graph_signature
        by_target = {s.target or s.arg.name: s.arg.name for s in signature.input_specs}
        (results,) = self.program.graph.output_node().args
        outputs: list[str] = []
        returned: list[_Text] = []
        updates: dict[str, str] = {}
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                updates[_short(by_target[str(spec.target)])] = self._name(result)
            elif isinstance(result, fx.Node) and isinstance(result.meta.get("val"), Tensor):
                returned.append(_Text(f"<{len(outputs)}>"))
                outputs.append(self._name(result))
            elif isinstance(result, fx.Node) or (text := literal(result)) is None:
                raise NoKernelError("forward returns a computed value that is not a tensor, which a kernel cannot do")
            else:
                returned.append(_Text(text))
        inputs = [
            self._input(s) for s in signature.input_specs if s.kind != InputKind.USER_INPUT or s.arg.name in self.paths
        ]
        calls = (self._node(n) for n in self.program.graph.nodes if n.op == "call_function")
        pairs = list(enumerate(zip(layouts, traced, strict=True)))
        return {
            "symbols": tuple(self.symbols.values()),
            "inputs": tuple(sorted(inputs, key=lambda given: not given.is_argument)),
            "nodes": tuple(node for node in calls if node),
            "outputs": tuple(outputs),
            "returns": _template(tree_unflatten(returned, self.program.call_spec.out_spec), self.settings.classes),
            "aliases": {k: self._alias(layout, fake) for k, (layout, fake) in pairs if layout.base},
            "orders": {k: own.order for k, (own, _) in pairs if not own.base and list(own.order) != sorted(own.order)},
            "updates": updates,
        }

    def _alias(self, layout: Layout, traced: Tensor) -> Alias:
        assert layout.base
        (name, base), output = layout.base, layout.output
        if output.element_size() != base.element_size() or output.is_conj() or output.is_neg():
            raise NoKernelError("forward returns a view that reinterprets another tensor, which a kernel cannot do")
        seen, sizes = ((*t.shape, *t.stride(), t.storage_offset()) for t in (output, traced))
        if tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes) != seen:
            if self.symbols:
                raise NeedsFixedShapesError
            sizes = seen
        rank = output.dim()
        return Alias(
            base=_short(name) if isinstance(name, str) else name,
            dtype=dtype_name(output.dtype),
            shape=tuple(map(self._size, sizes[:rank])),
            strides=tuple(map(self._size, sizes[rank:-1])),
            offset=self._size(sizes[-1] - base.storage_offset()),
            is_base=output is base,
        )

    def _input(self, spec: Any) -> Input:
        node = self.placeholders[spec.arg.name]
        tensor = node.meta["val"]
        if spec.kind == InputKind.USER_INPUT:
            access = self.paths[node.name]
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            access = self._constant(spec.target)
        else:
            *layers, own = spec.target.split(".")  # As in the guards, which then share one lookup of each layer.
            access = attribute_path(own, "self" + "".join(f"._modules[{name!r}]" for name in layers))
        shape, strides = (tuple(map(self._size, sizes)) for sizes in (tensor.shape, tensor.stride()))
        dense = tuple(self._size(math.prod(tensor.shape[d + 1 :])) for d in range(len(shape)))
        contiguous = all(n == 1 or s == d for n, s, d in zip(shape, strides, dense, strict=True))
        value = self._value(self._name(node), tensor)
        return Input(
            value=value, access=access, strides=None if contiguous else strides, is_argument=node.name in self.paths
        )

    def _constant(self, target: str) -> str:
        tensor: Any = self.program.constants[target]
        if access := self.settings.access(tensor):
            return access
        if "lifted_tensor" not in target:
            return attribute_path(target)
        return tensor_literal(tensor)

    def _unknown_size(self, message: str) -> Exception:
        return NeedsFixedShapesError() if self.symbols else NoKernelError(message)

    def _name(self, node: Any) -> str:
        return _short(node.name) if node.op == "placeholder" else super()._name(node)

    def _size(self, size: Any) -> Size:
        if isinstance(size, int):
            return size
        if not isinstance(size, torch.SymInt):
            raise NeedsFixedShapesError
        expr = sympy.expand(size.node.expr)
        if expr.is_Integer:
            return int(expr)
        allowed = sympy.Add | sympy.Mul | sympy.Pow | sympy.Symbol | sympy.Integer
        simple = all(isinstance(part, allowed) for part in sympy.preorder_traversal(expr))
        if not simple or not expr.free_symbols <= set(self.symbols) or not expr.is_polynomial():
            raise NeedsFixedShapesError
        return str(expr.subs({old: sympy.Symbol(new.name) for old, new in self.symbols.items()}))


def _short(placeholder: str) -> str:
    """Swaps export's `p_`, `b_` or `c_` for a mark that no node's name has, and that the kernel's text drops."""
    return re.sub(r"^[pbc]_(?=.)", lambda prefix: "@" * (1 + "pbc".index(prefix[0][0])), placeholder)


class _Text(str):
    """Source text that stands for one returned value."""


def _template(structure: Any, classes: Mapping[type, str]) -> str:
    """Prints the returned structure as a format string. `classes` says where a kernel finds named tuples."""

    def printed(value: Any) -> str:
        kind = type(value)
        if kind is _Text:
            return str(value)
        if kind is dict:
            return "{" + ", ".join(f"{key!r}: {printed(item)}" for key, item in value.items()) + "}"
        is_named = hasattr(kind, "_fields") and kind in classes
        if not (kind in (list, tuple) or is_named or kind.__module__ == "torch.return_types"):
            raise NoKernelError(f"forward returns a {kind.__name__}; a kernel returns tensors, tuples, lists and dicts")
        items = ", ".join(map(printed, value))
        if kind is tuple:
            return f"({items},)" if len(value) == 1 else f"({items})"
        if kind is list:
            return f"[{items}]"
        return f"{classes[kind]}._make([{items}])" if is_named else f"torch.return_types.{kind.__name__}([{items}])"

    return re.sub(r"<(\d+)>", r"{\1}", printed(structure).replace("{", "{{").replace("}", "}}"))
