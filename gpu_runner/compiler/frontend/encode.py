"""Encodes an exported program as the fields of a `Graph`, which is plain data."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_map_only, tree_unflatten

from agent_runtime.contracts.graph import Alias, Input, Node, Size
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import attribute_path, literal
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.layouts import Layout
from gpu_runner.compiler.frontend.nodes import NodeEncoder, tensor_literal
from gpu_runner.compiler.frontend.sizes.exported import ExportedSymbols
from gpu_runner.compiler.frontend.sizes.lifting import Lifting
from gpu_runner.compiler.frontend.sizes.moving import dimension, stride
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.problem.cases import resized
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import dtype_name

_NEVER_SYMBOLIC = re.compile(
    r"kernel_size|stride|padding|dilation|groups?|dims?|dimension|step|correction|exponent|ord|pad|divisor_override"
)
"""Arguments that lowerings unroll or branch on."""


class NeedsFixedShapesError(UnknownSizeError):
    """The graph's dynamic sizes are used in a way that a kernel cannot follow. The text says how."""


class ExportedNodes(NodeEncoder):
    """Encodes nodes whose sizes are an export's symbols."""

    symbols: ExportedSymbols

    def _node(self, node: fx.Node) -> Node | None:
        encoded = super()._node(node)
        for name, value in encoded.args.items() if encoded else ():
            if _NEVER_SYMBOLIC.fullmatch(name) and "{'size'" in str(value):
                raise NeedsFixedShapesError(f"`{name}` of {node.target} depends on the size")
        return encoded

    def _argument(self, given: Any) -> Any:
        if isinstance(given, fx.Node) and isinstance(number := given.meta.get("val"), torch.SymFloat):
            given = self.symbols.constant(number)
        return super()._argument(given)

    def _unknown_size(self, message: str) -> Exception:
        if not self.symbols.found:
            return NoKernelError(message)
        return NeedsFixedShapesError(message.replace("depends on the data", "is no integer formula in the sizes"))

    def _size(self, size: Any) -> Size:
        return self.symbols.size(size)


class Encoder(ExportedNodes):
    def __init__(
        self, program: ExportedProgram, inputs: list[Any], paths: list[str], settings: Guards, lifting: Lifting | None
    ) -> None:
        self.program, self.inputs, self.settings = program, inputs, settings
        self.placeholders = {n.name: n for n in program.graph.nodes if n.op == "placeholder"}
        specs = [s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
        given = [s.arg.name for s in specs if isinstance(self.placeholders[s.arg.name].meta.get("val"), Tensor)]
        self.paths = dict(zip(given[: len(paths)], paths, strict=True))
        self.held = dict(zip(given[len(paths) :], lifting.held if lifting else (), strict=False))
        self.fakes = {self._name(node): node.meta.get("val") for node in self.placeholders.values()}
        """The traced inputs, by their names in the graph."""
        numbers = (self.placeholders[name].meta["val"] for name in given[len(paths) + len(self.held) :])
        self.numbers = dict(zip(lifting.moving.settings if lifting else (), numbers, strict=True))
        """For each lifted setting, by its path, the tensor whose length stands for it."""
        self.shift = lifting.moving.shift if lifting else 0
        meanings = dict(lifting.moving.meanings) if lifting else {}
        meanings |= {path: meanings[path] + self.shift for path in self.numbers}
        traced = self._traced_sizes()
        firsts = [dimension(path, 0) for path in paths]
        examples = zip(firsts, tensors_in(inputs), strict=True)
        leading = {path: len(tensor) for path, tensor in examples if tensor.dim() and path not in meanings}
        self.symbols = ExportedSymbols(
            lifting.moving.symbols if lifting else (),
            # Where PyTorch has made one symbol of two, it keeps the meaning of the first.
            [(traced[path], meaning) for path, meaning in meanings.items() if path in traced],
            [(traced[path], example) for path, example in leading.items()],
            paths,
        )
        batches = dict(zip(leading, self.symbols.batches, strict=True))
        self.leading = [batches.get(path) for path in firsts]

    def _traced_sizes(self) -> dict[str, Any]:
        """Returns the inputs' sizes and strides, and the lifted settings, by their paths."""
        accesses = self.paths | {name: held.paths[0] for name, held in self.held.items()}
        found: dict[str, Any] = {}
        for name, access in accesses.items():
            tensor = self.placeholders[name].meta["val"]
            found |= {dimension(access, axis): size for axis, size in enumerate(tensor.shape)}
            found |= {stride(access, axis): step for axis, step in enumerate(tensor.stride())}
        return found | {path: tensor.shape[0] for path, tensor in self.numbers.items()}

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
                updates[self._name(self.placeholders[by_target[str(spec.target)]])] = self._name(result)
            elif isinstance(result, fx.Node) and isinstance(result.meta.get("val"), Tensor):
                returned.append(_Text(f"<{len(outputs)}>"))
                outputs.append(self._name(result))
            elif isinstance(result, fx.Node) or (text := literal(result)) is None:
                raise NoKernelError("forward returns a computed value that is not a tensor, which a kernel cannot do")
            else:
                returned.append(_Text(text))
        inputs = [self._input(spec) for spec in signature.input_specs if self._is_read(spec)]
        nodes = [self._node(n) for n in self.program.graph.nodes if n.op == "call_function"]
        pairs = list(enumerate(zip(layouts, traced, strict=True)))
        aliases = {k: self._alias(layout, fake) for k, (layout, fake) in pairs if layout.base}
        return {
            "symbols": tuple(self.symbols.found),
            "size_conditions": tuple(dict.fromkeys(self.symbols.conditions)),
            "inputs": tuple(sorted(inputs, key=lambda given: not given.is_argument)),
            "nodes": tuple(node for node in nodes if node),
            "outputs": tuple(outputs),
            "returns": _template(tree_unflatten(returned, self.program.call_spec.out_spec), self.settings.classes),
            "aliases": aliases,
            "orders": {k: own.order for k, (own, _) in pairs if not own.base and list(own.order) != sorted(own.order)},
            "updates": updates,
        }

    def _is_read(self, spec: Any) -> bool:
        """Leaves out the arguments that stand for numbers, and each weight that an argument has taken the place of."""
        if spec.kind == InputKind.USER_INPUT:
            return spec.arg.name in self.paths or spec.arg.name in self.held
        tensor = self.program.state_dict.get(spec.target, self.program.constants.get(spec.target))
        return bool(self.placeholders[spec.arg.name].users) or all(tensor is not h.tensor for h in self.held.values())

    def _alias(self, layout: Layout, traced: Tensor) -> Alias:
        assert layout.base
        (name, base), output = layout.base, layout.output
        if output.element_size() != base.element_size() or output.is_conj() or output.is_neg():
            raise NoKernelError("forward returns a view that reinterprets another tensor, which a kernel cannot do")
        seen, sizes = ((*t.shape, *t.stride(), t.storage_offset()) for t in (output, traced))
        if tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes) != seen:
            if self.symbols.found:
                raise NeedsFixedShapesError("the strides of a view that it returns cannot be traced")
            sizes = seen
        rank = output.dim()
        return Alias(
            base=self._name(self.placeholders[name]) if isinstance(name, str) else name,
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
            access = self.held[node.name].paths[0] if node.name in self.held else self.paths[node.name]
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

    def _name(self, node: Any) -> str:
        if node.name in self.held:
            return self.held[node.name].name
        return _short(node.name) if node.op == "placeholder" else super()._name(node)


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
