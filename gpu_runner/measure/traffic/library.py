"""Counts a call into PyTorch by its operands: it reads each input once, and writes each result once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_runner.problem.cases import distinct_elements
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import size_bytes

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize_"}
_RELABELS = {"_reinterpret_tensor", "set_", "lift_fresh", "record_stream"}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_GATHERS = {"embedding", "gather", "index", "index_select", "take"}
_SCATTERS = {"index_copy_", "index_fill_", "index_put_", "scatter_"}
_ACCUMULATIONS = {"index_add_", "index_reduce_", "scatter_add_", "scatter_reduce_"}


class Operand(NamedTuple):
    tensor: Tensor
    size_bytes: int
    is_written: bool


def buffer_of(tensor: Tensor) -> int:
    """Identifies a tensor's storage, even where it has no address."""
    return int(tensor.untyped_storage()._cdata)


def bytes_in(tensor: Tensor) -> int:
    return min(distinct_elements(tensor).nbytes, size_bytes(tensor))


def launches_nothing(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return bool(is_view or operator.namespace == "prim" or name in _ALLOCATIONS | _RELABELS)


def operands(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[Operand]:
    name, parameters = operator.overloadpacket.__name__, operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    for position, parameter in enumerate(parameters):
        is_written = bool(parameter.alias_info and parameter.alias_info.is_write)
        for tensor in tensors_in(given.get(parameter.name)):
            size, is_read = bytes_in(tensor), not (is_written and parameter.kwarg_only)
            if position == 0 and name in _GATHERS:
                size = min(size, result.nbytes)
            elif position == 0 and name in _SCATTERS | _ACCUMULATIONS:
                size = min(size, _scattered(name, given) * tensor.element_size())
                is_read = name in _ACCUMULATIONS or bool(given.get("accumulate") or given.get("reduce"))
            elif position == 0 and (name in _OVERWRITES or name.startswith("new_") or name.endswith("_like")):
                is_read = False
            if is_read:
                yield Operand(tensor, size, False)
            if is_written:
                yield Operand(tensor, size, True)
    old = {buffer_of(tensor) for tensor in tensors_in(given)}
    yield from (Operand(new, bytes_in(new), True) for new in tensors_in(result) if buffer_of(new) not in old)


def _scattered(name: str, given: dict[str, Any]) -> int:
    """Returns how many elements an update in place names."""
    target: Tensor = given["self"]
    if name.startswith("scatter"):
        return int(given["index"].numel())
    if name != "index_put_":
        return int(target.numel() // max(target.size(given["dim"]), 1) * given["index"].numel())
    if any(index.dtype == torch.bool for index in tensors_in(given["indices"])):
        return target.numel()
    return int(torch.ops.aten.index(target, given["indices"]).numel())
