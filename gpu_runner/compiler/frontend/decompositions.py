"""The decompositions that take an exported graph down to the operators that the compiler lowers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._export.utils import _special_op_to_preserve_cia
from torch.export import ExportedProgram
from torch.export.exported_program import (
    _override_composite_implicit_decomp,
    _split_decomp_table_to_cia_and_python_decomp,
)
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpu_runner.compiler.frontend import margins, optimizers, sampling
from gpu_runner.compiler.frontend.attention import with_lengths_tied
from gpu_runner.compiler.frontend.training.decompositions import Kernels, for_training, resampling_kernels

_LOWERED_WHOLE = ("roll", "silu", "mish", "elu", "leaky_relu", "hardtanh", "baddbmm", "select_scatter")
"""Operators for which our own lowering, or the library, beats PyTorch's decomposition."""
_TENSOR_ENDS = ("Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")
_NEAREST = ("upsample_nearest", "_upsample_nearest_exact")
_FORMS = ("default", "vec")
_UNLIKE_EAGER = (
    # The variance overflows where the deviation does not.
    "std.correction",
    "std_mean.correction",
    # The product overflows unless it is fused with the sum.
    "lerp.Scalar",
    "lerp.Tensor",
    # The outer product overflows before `alpha` can shrink it.
    "addr.default",
    # They would accept the negative indices that eager refuses.
    "index_add.default",
    "index_copy.default",
    "max_unpool2d.default",
    "max_unpool3d.default",
    # They accept negative indices, and would become `index_copy`.
    "index_fill.int_Scalar",
    "index_fill.int_Tensor",
    # They would accept ends that the dtype cannot hold.
    *(f"{name}.{ends}" for name in ("linspace", "logspace") for ends in _TENSOR_ENDS),
    # They would treat NaN and infinity differently.
    "_softmax_backward_data.default",
    "_scaled_dot_product_flash_attention_for_cpu.default",
    *(f"upsample_{mode}.{form}" for mode in ("linear1d", "trilinear3d", "bicubic2d") for form in _FORMS),
    # They would use a scale factor that eager ignores.
    *(f"{mode}{n}d.{form}" for mode in _NEAREST for n in (1, 2, 3) for form in _FORMS),
    # They would differ on a negative index, and on the sign of a zero.
    "_unsafe_masked_index.default",
    "native_dropout_backward.default",
)
"""Operators whose decompositions differ from eager on some values."""


def decomposed(program: ExportedProgram, table: Any) -> ExportedProgram:
    with _all_left_to_the_table():
        result: ExportedProgram = program.run_decompositions(table)
    return result


@contextlib.contextmanager
def decomposing(training: bool = False) -> Iterator[dict[Any, Callable[..., Any]]]:
    """Gives the table for AOTAutograd. Inside, it keeps whole the composite operators that export would, unless it is
    `training`: those have no derivatives of their own."""
    whole, table = _for_aot()
    if training:
        whole, table = {}, for_training(table)
    with _all_left_to_the_table(training), _override_composite_implicit_decomp(whole):
        yield table


@functools.cache
def _for_aot() -> tuple[dict[Any, Any], dict[Any, Any]]:
    composite, others = _split_decomp_table_to_cia_and_python_decomp(decompositions().materialize())
    del others[torch.ops.aten.multinomial.default]  # The back end's checks replay a draw, and see no near ties in one.
    return {op: how for op, how in composite.items() if how in (_special_op_to_preserve_cia, with_lengths_tied)}, others


@contextlib.contextmanager
def _all_left_to_the_table(training: bool = False) -> Iterator[None]:
    """Suspends decompositions that PyTorch registers as autograd kernels, and so applies whatever the table says."""
    aten = torch.ops.aten
    packets = aten.multi_margin_loss, aten.multilabel_margin_loss_forward, aten.upsample_bicubic2d
    changes: dict[Any, Kernels] = {op.default: {torch._C.DispatchKey.Autograd: None} for op in packets}
    with contextlib.ExitStack() as stack:
        for op, kernels in (changes | (resampling_kernels() if training else {})).items():
            stack.enter_context(_with_kernels(op, kernels))
        yield


@contextlib.contextmanager
def _with_kernels(op: Any, changes: Kernels) -> Iterator[None]:
    def register(kernels: Kernels) -> None:
        op.py_kernels.clear()
        op.py_kernels.update({key: kernel for key, kernel in kernels.items() if kernel})
        op._dispatch_cache.clear()

    usual = op.py_kernels.copy()
    register(usual | changes)
    try:
        yield
    finally:
        register(usual)


def decompositions() -> Any:
    aten, table = torch.ops.aten, torch.export.default_decompositions()
    for name in (*_LOWERED_WHOLE, *_UNLIKE_EAGER):
        packet, _, overload = name.partition(".")
        with contextlib.suppress(KeyError):
            table.pop(getattr(getattr(aten, packet), overload or "default"))
    for op in [op for op in table.decomp_table if _is_random(op)]:
        table.pop(op)
    entropy = aten.binary_cross_entropy.default
    table[entropy] = _with_range_check(table[entropy])
    norm, loss = aten.linalg_vector_norm.default, aten.nll_loss_forward.default
    usual_norm = table[norm] if norm in table else torch._decomp.decomposition_table[norm]
    table[norm], table[loss] = _with_single_terms(usual_norm), _summed_from_zero(table[loss])
    table[aten.multi_margin_loss.default] = margins.multi_margin_loss
    table[aten.multilabel_margin_loss_forward.default] = margins.multilabel_margin_loss
    table[aten.multinomial.default] = sampling.multinomial
    table[aten.cat.default] = _without_empty_parts
    table[aten.scaled_dot_product_attention.default] = with_lengths_tied
    table[aten.index_put.default] = _with_sizes_tied
    table[aten.index_add.default] = _with_slices_tied
    table.update(optimizers.decompositions())
    if torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().isnan():
        table[aten._to_copy.default] = _overflowing_to_nan()
    return table


def _is_random(op: Any) -> bool:
    """A decomposition of a random operator draws other numbers than eager does. A composite one is eager's own."""
    return torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose()


def _without_empty_parts(tensors: list[Tensor], dim: int = 0) -> Any:
    """A key-value cache starts as an empty tensor, which adds nothing to a `cat` but its dtype."""
    parts = [part for part in tensors if not statically_known_true(part.numel() == 0)]
    if len(parts) in (0, len(tensors)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    # Eager's result is channels-last only if every part is.
    return torch.cat([part.to(dtype) for part in parts], dim).contiguous()


def _with_sizes_tied(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Keeps `index_put` whole, and tells export that its values must fit its indices, which PyTorch leaves unsaid."""
    if all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices):
        with disable_proxy_modes_tracing():
            torch.broadcast_shapes(torch.ops.aten.index.Tensor(x, indices).shape, values.shape)
    return NotImplemented


def _with_slices_tied(x: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> Any:
    """Does the same for `index_add`."""
    if x.dim() == source.dim():
        for axis, size in enumerate(source.shape):
            torch._check(size == (index.numel() if axis == dim % x.dim() else x.shape[axis]))
    return NotImplemented


def _overflowing_to_nan() -> Callable[..., Any]:
    """Kernels saturate a cast to float8_e4m3fn, as PyTorch 2.13 does. In older releases an overflow gives NaN."""
    pending: list[Tensor] = []

    def decomposition(x: Tensor, **options: Any) -> Any:
        if pending or options.get("dtype") != torch.float8_e4m3fn or x.dtype == torch.float8_e4m3fn:
            return NotImplemented
        pending.append(x)  # The cast below comes back here.
        try:
            wide = x.float()
            return torch.ops.aten._to_copy.default(wide.masked_fill(wide.abs() > 464, torch.nan), **options)
        finally:
            pending.clear()

    return decomposition


def _with_single_terms(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager takes a norm of one element as its size, with no power that could overflow."""

    def decomposition(x: Tensor, ord: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        sizes = [x.shape[axis] for axis in dim] if dim and x.dim() else x.shape
        is_single = ord != 0 and all(isinstance(size, int) and size == 1 for size in sizes)
        return usual(x, 1 if is_single else ord, dim, *args, **kwargs)

    return decomposition


def _summed_from_zero(usual: Callable[..., Any]) -> Callable[..., Any]:
    """Eager adds the unreduced loss of an unbatched input to 0, so it is never -0."""

    def decomposition(given: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
        loss, total = usual(given, target, weight, reduction, ignored)
        return loss.sum() if given.dim() == 1 and not reduction else loss, total

    return decomposition


def _with_range_check(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eager refuses a probability outside [0, 1]. Here one becomes an index out of range, which a kernel checks."""

    def decomposition(given: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_outside = ~((given >= 0) & (given <= 1) & (target >= 0) & (target <= 1))
        zero = given.new_zeros(1).gather(0, is_outside.any().long().view(1))
        return usual(given, target, *args, **kwargs) - zero[0]

    return decomposition
