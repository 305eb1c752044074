"""Builds the flash-attention template for `scaled_dot_product_attention`."""

import math
from collections.abc import Mapping
from typing import Any

from gpu_runner.compiler.ir.attention import FlashAttention
from gpu_runner.compiler.ir.expr import Expr, all_hold, apply, position, where
from gpu_runner.compiler.ir.index import ONE, Index, Var, of, product
from gpu_runner.compiler.ir.lazy import Shape, unflatten
from gpu_runner.compiler.ir.templates import View, matmul_axes, result_of
from gpu_runner.compiler.passes.attention.expressions import simplified
from gpu_runner.compiler.passes.attention.patterns import FLOATS, coordinates, fits


def library_attention(args: Mapping[str, Any], shape: Shape, for_gpu: bool) -> FlashAttention | None:
    """Takes the call's arguments and the shape of its result. Returns None if the template does not suit it."""
    query, key, value, mask = (args[name] for name in ("query", "key", "value", "attn_mask"))
    place, channel, dtype = Var("key_at", key.shape[-2]), Var("depth_at", key.shape[-1]), query.buffer.dtype
    suits = fits(place, channel, shape, for_gpu) if for_gpu else product((*shape, *key.shape)).example
    if args["dropout_p"] or dtype not in FLOATS or not suits or value.shape[-2] != place.extent:
        return None
    matrix, row, column = coordinates(*matmul_axes(shape))
    batch = unflatten(matrix, shape[:-2])

    def grouped(view: View, last: Index) -> Expr:
        if not args["enable_gqa"] or view.shape[-3] == shape[-3]:
            return view.element((*batch, of(place), last))
        return view.element((*batch[:-1], batch[-1] // (shape[-3] // view.shape[-3]), of(place), last))

    logit = score = result_of("score", row, of(place))
    if args["scale"] is None and channel.extent.constant is None:
        logit *= apply("rsqrt", position(channel.extent, "f32"))
    else:
        logit *= channel.extent.example**-0.5 if args["scale"] is None else float(args["scale"])
    if mask:  # PyTorch adds a boolean mask too, so a NaN shows through it.
        given = mask.element((*batch, row, of(place)))
        logit += where(given, 0, -math.inf) if given.kind == "bool" else given
    is_fused = False
    if args["is_causal"]:
        # PyTorch's fused kernels overwrite a later key's score. For the calls that they refuse, it adds -inf.
        views, is_past = (query, key, value), all_hold([row - of(place)])
        is_fused = all(len(v.shape) == 4 and (v.shape[::3], v.strides[3]) == (shape[::3], ONE) for v in views)
        is_fused &= args["enable_gqa"] or all(view.shape[1] == shape[1] for view in views)
        logit = where(is_past, logit, -math.inf) if is_fused else logit + where(is_past, 0, -math.inf)
    logit, factor = simplified(logit, score)
    loads = query.element((*batch, row, of(channel))), grouped(key, of(channel)), grouped(value, column)
    dtypes = dtype, dtype
    return FlashAttention(
        *loads, logit, score, factor, place, channel, shape[-1], dtypes, is_safe=True, is_causal=is_fused
    )
