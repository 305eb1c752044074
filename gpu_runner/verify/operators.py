"""Which of PyTorch's operators a kernel may call, and whom to blame for one that it may not."""

import fnmatch
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

_ALLOCATION = "empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like new_empty"
_ALLOCATION += (
    " new_empty_strided new_zeros new_ones new_full scalar_tensor fill_ zero_ resize_ resize_as_ set_ lift_fresh"
)
_COPIES = "copy_ copy clone _to_copy to _copy_from cat stack constant_pad_nd repeat im2col lift_fresh_copy _unsafe_view"
_COPIES += " _local_scalar_dense item to_mkldnn to_dense record_stream is_pinned _pin_memory is_set_to is_same_size"
_PRODUCTS = "mm bmm addmm addmm_ baddbmm baddbmm_ addbmm mv addmv dot matmul linear _int_mm _scaled_mm mkldnn_linear"
_PRODUCTS += " convolution _convolution mkldnn_convolution cudnn_convolution cudnn_convolution_transpose"
_MINDSPORE_MOVES = (
    "Custom Reshape View Transpose TransposeView ExpandDims Squeeze BroadcastTo Flatten StridedSlice Slice"
)
_MINDSPORE_MOVES += " Contiguous Copy Clone Cast Concat Stack Zeros ZerosLike ZerosLikeExt Ones OnesLike FillV2 Empty"
_MINDSPORE_PRODUCTS = "MatMul MatMulExt BatchMatMul BatchMatMulExt Dense Conv2D Conv3D"
_MOVES = {f"aten::{name}" for name in (*_ALLOCATION.split(), *_COPIES.split())} | {"mkl::_mkl_reorder_linear_weight"}
_MOVES |= {
    f"numpy::{name}" for name in ("reshape", "ravel", "transpose", "copy", "copyto", "concatenate", "stack", "shape")
}
_MOVES |= {f"numpy::{name}_like" for name in ("empty", "zeros", "ones", "full")}
_MOVES |= {f"mindspore::{name}" for name in _MINDSPORE_MOVES.split()}
_LIBRARY = {f"aten::{name}" for name in _PRODUCTS.split()} | {"mkl::_mkl_linear", "numpy::matmul", "numpy::dot"}
_LIBRARY |= {f"mindspore::{name}" for name in _MINDSPORE_PRODUCTS.split()}
_NOT_THE_KERNELS = (
    "aten",
    "prims",
    "quantized",
    "_quantized",
    "mkldnn",
    "mkl",
    "onednn",
    "inductor",
    "sparse",
    "numpy",
    "mindspore",
    "npu",
)
_COMPILERS = {"Torch-Compiled Region": "torch.compile", "TorchScript": "TorchScript"}
_BACK_TO_PYTHON = ("PythonSubclass", "PythonDispatchMode")

Standing = Literal["free", "library", "allowed", "forbidden"]


def standing(chain: Sequence[str], allowed: Iterable[str]) -> tuple[Standing, str]:
    """`chain` is one nesting of operators, outermost first. The name is the one that the kernel's author knows."""
    marks = [k for k, entry in enumerate(chain) if entry in _BACK_TO_PYTHON]
    patterns, called = [_pattern(text) for text in allowed], ""
    for entry in chain[marks[-1] if marks else 0 :]:
        compiler = next((name for label, name in _COMPILERS.items() if entry.startswith(label)), None)
        name, _, overload = (compiler, "", "") if compiler else entry.partition(".")
        if not compiler and name.partition("::")[0] not in _NOT_THE_KERNELS:
            continue  # The kernel's own operator, or a label. What it calls is still looked at.
        called = called or name
        if name in _LIBRARY:
            return "library", name
        if name in _MOVES or _is_view(name, overload):
            return "free", name
        if any(fnmatch.fnmatchcase(form, p) for p in patterns for form in (name, name.removeprefix("aten::"))):
            return "allowed", called
        if not _only_calls_others(name, overload):
            return "forbidden", called
    return "free", called


def unknown(allowed: Iterable[str]) -> list[str]:
    """Those that are surely misspelt."""
    names = {text: _pattern(text).removeprefix("aten::") for text in allowed if text not in _COMPILERS.values()}
    return [text for text, name in names.items() if name.isidentifier() and not hasattr(torch.ops.aten, name)]


def _pattern(text: str) -> str:
    """As people write one: `softmax`, `torch.softmax`, `aten::softmax`, or a receipt's `aten._softmax.default`."""
    text = text.strip()
    if text in _COMPILERS.values():
        return text
    for prefix in ("torch.ops.", "torch.nn.functional.", "torch.", "F."):
        text = text.removeprefix(prefix)
    first, *rest = text.replace("::", ".").split(".")
    return f"{first}::{rest[0]}" if rest and first in _NOT_THE_KERNELS else first


@functools.cache
def _operator(name: str, overload: str) -> Any:
    namespace, _, short = name.partition("::")
    try:
        return getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    except (AttributeError, RuntimeError):
        return None


def _is_view(name: str, overload: str) -> bool:
    operator = _operator(name, overload)
    return bool(operator and (operator.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & set(operator.tags)))


def _only_calls_others(name: str, overload: str) -> bool:
    """Such as `einsum` and `conv2d`, which are judged by what they turn into."""
    operator = _operator(name, overload)
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA")
    has = [torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys] if operator else []
    return has == [True, False, False]
