"""Sorts the frameworks' operators into those that move data, call a BLAS or convolution library, or compute."""

import functools
from typing import Any, Literal

import torch

NAMESPACES = "aten prims quantized _quantized mkldnn mkl onednn inductor sparse numpy mindspore npu"
"""An operator in any other namespace is the user's own."""
_MOVES = {
    "aten": """empty empty_like empty_strided empty_permuted zeros zeros_like ones ones_like full full_like new_empty
        new_empty_strided new_zeros new_ones new_full scalar_tensor fill_ zero_ resize_ resize_as_ set_ lift_fresh
        copy_ copy clone _to_copy to _copy_from cat stack constant_pad_nd repeat im2col lift_fresh_copy _unsafe_view
        _local_scalar_dense item to_mkldnn to_dense record_stream is_pinned _pin_memory is_set_to is_same_size
        slice_backward select_backward""",
    "mkl": "_mkl_reorder_linear_weight",
    "numpy": "reshape ravel transpose copy copyto concatenate stack shape empty_like zeros_like ones_like full_like",
    "mindspore": """Custom Reshape View Transpose TransposeView ExpandDims Squeeze BroadcastTo Flatten StridedSlice
        Slice Contiguous Copy Clone Cast Concat Stack Zeros ZerosLike ZerosLikeExt Ones OnesLike FillV2 Empty""",
}
_LIBRARY = {
    "aten": """mm bmm addmm addmm_ baddbmm baddbmm_ addbmm mv addmv dot matmul linear _int_mm _scaled_mm mkldnn_linear
        convolution _convolution mkldnn_convolution cudnn_convolution cudnn_convolution_transpose
        scaled_dot_product_attention _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention convolution_backward
        convolution_backward_overrideable
        _scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
        _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward""",
    "mkl": "_mkl_linear",
    "numpy": "matmul dot",
    "mindspore": "MatMul MatMulExt BatchMatMul BatchMatMulExt Dense Conv2D Conv3D",
}


@functools.cache
def kind_of(operator: str) -> Literal["custom", "library", "move", "composite", "compute"]:
    """Classifies an operator, which is named like `aten::add.Tensor`. A move allocates, views or copies."""
    name, _, overload = operator.partition(".")
    namespace, _, short = name.partition("::")
    if namespace not in NAMESPACES.split():
        return "custom"
    if short in _LIBRARY.get(namespace, "").split():
        return "library"
    if short in _MOVES.get(namespace, "").split():
        return "move"
    try:
        found: Any = getattr(getattr(getattr(torch.ops, namespace), short), overload or "default")
    except (AttributeError, RuntimeError):
        return "compute"
    if found.is_view or {torch.Tag.inplace_view, torch.Tag.view_copy} & set(found.tags):
        return "move"
    # A composite, such as `einsum` or `conv2d`, only calls other operators.
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA")
    has_kernel = [torch._C._dispatch_has_kernel_for_dispatch_key(found.name(), key) for key in keys]
    return "composite" if has_kernel == [True, False, False] else "compute"
