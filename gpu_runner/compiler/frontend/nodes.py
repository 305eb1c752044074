"""Encodes the nodes of an FX graph of ATen operators as plain data."""

import math
import operator
import re
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, fx

from agent_runtime.contracts.graph import Node, Size, Value
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.guards.assumptions import literal
from gpu_runner.compiler.frontend.symbols import UnknownSizeError
from gpu_runner.problem.imports.importing import imported_file
from gpu_runner.problem.loading import is_user_file, is_wrapper
from gpu_runner.problem.memory import dtype_name

LARGEST_LITERAL = 4096
_CHECKED_BY_THE_GUARD = ("aten._assert_tensor_metadata.default",)


class NodeEncoder(ABC):
    @abstractmethod
    def _size(self, size: Any) -> Size:
        """Encodes a size, or raises `UnknownSizeError`."""

    def _unknown_size(self, message: str) -> Exception:
        return NoKernelError(message)

    def _node(self, node: fx.Node) -> Node | None:
        """Encodes a call, or returns None if it only picks a result or works out a size."""
        value, target = node.meta.get("val"), node.target
        file, line = place_of(node)
        place = f" (line {line})" if line else ""
        if "assert_scalar" in str(target) or "constrain_range" in str(target):
            raise self._unknown_size(f"a size depends on the data{place}")
        # An operator that returns nothing is there for its effect, which is mostly to raise an error.
        is_check = isinstance(target, torch._ops.OpOverload) and not target._schema.returns
        if is_check and str(target) not in _CHECKED_BY_THE_GUARD:
            value = ()
        if target is operator.getitem or not isinstance(value, Tensor | list | tuple):
            return None
        if not isinstance(target, torch._ops.OpOverload):
            raise NoKernelError(f"unsupported operator {target}{place}: control flow and mode changes cannot be fused")
        args: dict[str, Any] = {}
        try:
            for k, parameter in enumerate(target._schema.arguments):
                given = node.args[k] if k < len(node.args) else node.kwargs.get(parameter.name, _default(parameter))
                args[parameter.name] = self._argument(given)
            many = not isinstance(value, Tensor)
            named: Any = {f"{node.name}.{k}": v for k, v in enumerate(value)} if many else {node.name: value}
            results = tuple(self._value(name, v) if isinstance(v, Tensor) else None for name, v in named.items())
        except UnknownSizeError:
            raise self._unknown_size(
                f"unsupported operator {target}{place}: a size or a number depends on the data"
            ) from None
        keywords = tuple(p.name for p in target._schema.arguments if p.kwarg_only)
        return Node(
            op=str(target), args=args, keywords=keywords, results=results, returns_many=many, line=line, file=file
        )

    def _argument(self, given: Any) -> Any:
        match given:
            case fx.Node() if isinstance(given.meta.get("val"), Tensor):
                return {"tensor": self._name(given)}
            case fx.Node():
                size = self._size(given.meta.get("val"))
                return size if isinstance(size, int) else {"size": size}
            case list() | tuple():
                return [self._argument(item) for item in given]
            case torch.dtype() | torch.layout() | torch.memory_format():
                return {"torch": str(given).removeprefix("torch.")}
            case torch.device():
                return {"device": given.type}
            case float() if not math.isfinite(given):
                return {"float": str(given)}
            case complex():
                raise NoKernelError("complex numbers are not supported")
        return given

    def _name(self, node: Any) -> str:
        return f"{node.args[0].name}.{node.args[1]}" if node.target is operator.getitem else str(node.name)

    def _value(self, name: str, tensor: Tensor) -> Value:
        return Value(name=name, dtype=dtype_name(tensor.dtype), shape=tuple(map(self._size, tensor.shape)))


def tensor_literal(tensor: Tensor) -> str:
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        text = literal(tensor.tolist()) if tensor.numel() <= LARGEST_LITERAL else None
    if text is None:
        raise NoKernelError("forward uses a large tensor that is no attribute of the model; register it as a buffer")
    shaped = f".view{tuple(tensor.shape)}" if 0 in tensor.shape[:-1] else ""
    return f"torch.tensor({text}, dtype={tensor.dtype}, device={tensor.device.type!r}){shaped}"


def place_of(node: fx.Node) -> tuple[str | None, int | None]:
    """Returns the innermost line outside PyTorch that led to the node. A problem's own file needs no name."""
    frames = re.findall(r'File "(.*?)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [(path, line) for path, line in frames if not is_wrapper(path)]
    own: list[tuple[str | None, str]] = []
    for path, line in frames:
        if (imported := imported_file(path)) or is_user_file(path):
            own.append((imported[0] if imported else None, line))
    found = own or [(path, line) for path, line in frames if "/torch/" not in path]
    return (found[-1][0], int(found[-1][1])) if found else (None, None)


def _default(parameter: Any) -> Any:
    """Returns a parameter's default. A schema gives that of a memory format as a bare number."""
    if "MemoryFormat" in str(parameter.real_type) and parameter.default_value is not None:
        return torch.contiguous_format
    return parameter.default_value
