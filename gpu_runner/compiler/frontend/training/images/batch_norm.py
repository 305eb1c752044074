"""Separates BatchNorm's result from its statistics, so that the backward graph can compute the result again.

The gradient of a SiLU or a ReLU6 reads that result. BatchNorm's own gradient reads the input anyway.
"""

import operator
from typing import Any

import torch
from torch import fx

from gpu_runner.compiler.frontend.training.editing import Editor, replace

aten = torch.ops.aten
_IN_TRAINING = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
_IN_EVAL = aten._native_batch_norm_legit_no_training.default


def rewrite_batch_norms(graph: fx.Graph) -> None:
    for target in (*_IN_TRAINING, _IN_EVAL):
        for call in graph.find_nodes(op="call_function", target=target):
            if _is_plain(call):
                _rewrite(call)
    for call in graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        # Each mode reads one pair of statistics. The other would be saved for nothing, or is empty and has no nest.
        running, of_batch, is_training = call.args[3:5], call.args[5:7], call.args[7]
        statistics = (None, None, *of_batch) if is_training else (*running, *running)
        call.args = (*call.args[:3], *statistics, *call.args[7:])


def _is_plain(call: Any) -> bool:
    """Statistics that are saved in half precision are too coarse to normalise with."""
    x, *vectors = (arg.meta["val"] for arg in call.args if isinstance(arg, fx.Node))
    statistics = vectors if call.target is _IN_EVAL else call.meta["val"][1:3]
    is_float = all(isinstance(each, torch.Tensor) and each.dtype == torch.float32 for each in (*vectors, *statistics))
    return is_float and x.dtype != torch.float64 and (call.target is _IN_EVAL or call.args[-3] is True)


def _rewrite(call: Any) -> None:
    picked = {user.args[1]: user for user in call.users if user.target is operator.getitem}
    if 0 not in picked or (call.target is not _IN_EVAL and not {1, 2} <= picked.keys()):
        return
    result, (x, weight, bias) = picked[0], call.args[:3]
    emit = Editor(result)
    if call.target is _IN_EVAL:
        mean, variance, _, eps = call.args[3:]
        gain = emit(aten.rsqrt.default, emit(aten.add.Tensor, variance, eps))
    else:
        mean, gain = picked[1], picked[2]
        result.prepend(mean)
        result.prepend(gain)
    slope = emit(aten.mul.Tensor, gain, weight) if weight else gain
    # Eager folds the mean into the bias. That loses accuracy, so it is copied only for an infinite slope, where it
    # decides between NaN and infinity.
    zero = emit(aten.full.default, [], 0, dtype=torch.float32, device=x.meta["val"].device)
    folds = emit(aten.isinf.default, slope)
    folded = emit(aten.where.self, folds, emit(aten.mul.Tensor, mean, slope), zero)
    centre, shift = emit(aten.where.self, folds, zero, mean), emit(aten.sub.Tensor, bias or zero, folded)
    shape = [-1, *[1] * (x.meta["val"].dim() - 2)]
    centre, slope, shift = (emit(aten.view.default, each, shape) for each in (centre, slope, shift))
    new = emit(aten.add.Tensor, emit(aten.mul.Tensor, emit(aten.sub.Tensor, x, centre), slope), shift)
    if (dtype := result.meta["val"].dtype) != torch.float32:
        new = emit(aten._to_copy.default, new, dtype=dtype)
    new.meta["val"] = result.meta["val"]
    replace(result, new)
