"""The decompositions of the margin losses, and of their gradients."""

from typing import Any

import torch
from torch import Tensor

MOST_LABELS, MOST_LABELS_ON_A_CPU = 64, 20
"""A multi-label margin loss with more classes is left to PyTorch, which visits only the labels that a sample has."""


def multi_margin_loss(
    given: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = 1
) -> Any:
    """Eager adds up only the margins above 0, so a NaN adds nothing. PyTorch's decomposition would pass it on."""
    if given.dtype == torch.float64 or not given.numel():
        return NotImplemented
    scores, label = torch.atleast_2d(given).float(), target.reshape(-1, 1)
    excess = margin - scores.gather(1, label) + scores
    terms = excess if p == 1 else excess * excess
    if weight is not None:
        terms = terms * weight.reshape(1, -1).expand_as(scores).gather(1, label)
    is_other = torch.arange(scores.shape[1], device=given.device) != label
    losses = terms.where((excess > 0) & is_other, 0).mean(1)
    return _reduced(losses.view(target.shape), reduction).to(given.dtype)


def multilabel_margin_loss(given: Tensor, target: Tensor, reduction: int) -> Any:
    """As `multi_margin_loss`, for every pair of a label and another class. A sample's labels end at its first -1."""
    if _is_left_to_pytorch(given):
        return NotImplemented
    scores, labels = torch.atleast_2d(given).float(), torch.atleast_2d(target)
    samples, classes = scores.shape
    is_listed = (labels == -1).cumsum(1) == 0
    is_label = is_listed.new_zeros(samples, classes + 1).scatter(1, labels.where(is_listed, classes), True)[:, :-1]
    # On a CPU, eager refuses a label out of range even after the -1.
    is_checked = labels != -1 if given.device.type == "cpu" else is_listed
    bars = (1 - scores.gather(1, labels.where(is_checked, 0))).where(is_listed, -torch.inf)
    excess = bars[:, :, None] + scores.masked_fill(is_label, -torch.inf)[:, None]
    losses = excess.where(excess > 0, 0).sum((1, 2)) / classes
    loss = _reduced(losses.view(given.shape[:-1]), reduction)
    return loss.to(given.dtype), is_label.reshape(target.shape).to(given.dtype)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    """Applies a loss's `reduction`, which ATen numbers: none, mean, sum."""
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses


def multi_margin_loss_backward(
    gradient: Tensor,
    given: Tensor,
    target: Tensor,
    p: float,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Any:
    if given.dtype == torch.float64 or not given.numel():
        return NotImplemented
    scores, label = torch.atleast_2d(given).float(), target.reshape(-1, 1)
    excess = margin - scores.gather(1, label) + scores
    slopes = torch.ones_like(excess) if p == 1 else 2 * excess
    if weight is not None:
        slopes = slopes * weight.reshape(1, -1).expand_as(scores).gather(1, label)
    is_other = torch.arange(scores.shape[1], device=given.device) != label
    slopes = _per_term(slopes, reduction).where((excess > 0) & is_other, 0)
    slopes = slopes.where(is_other, 0 - slopes.sum(1, keepdim=True))
    return (slopes * gradient.reshape(-1, 1)).view(given.shape).to(given.dtype)


def multilabel_margin_loss_backward(
    gradient: Tensor, given: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Any:
    if _is_left_to_pytorch(given):
        return NotImplemented
    scores, labels = torch.atleast_2d(given).float(), torch.atleast_2d(target)
    listed = labels.where((labels < 0).cumsum(1) == 0, -1)
    repeats = (listed[:, None] == torch.arange(scores.shape[1], device=given.device)[:, None]).float().sum(2)
    is_active = (1 - scores[:, :, None] + scores[:, None] > 0) & (repeats == 0)[:, None]
    pairs = repeats[:, :, None].where(is_active, 0)
    slopes = _per_term(pairs.sum(1) - pairs.sum(2), reduction)
    return (slopes * gradient.reshape(-1, 1)).view(given.shape).to(given.dtype)


def soft_margin_loss_backward(gradient: Tensor, given: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Eager's quotient is NaN where the exponential overflows, as the loss itself then does."""
    wide = torch.promote_types(given.dtype, torch.float32)
    z = (-target.to(wide) * given.to(wide)).exp()
    slopes = -target.to(wide) * z / (1 + z) * gradient
    return (slopes / given.numel() if reduction == 1 else slopes).to(given.dtype)


def _per_term(slopes: Tensor, reduction: int) -> Tensor:
    """A margin loss is a mean over the classes, and with a `reduction` of 1 over the samples too."""
    return slopes / (slopes.numel() if reduction == 1 else slopes.shape[1])


def _is_left_to_pytorch(given: Tensor) -> bool:
    most = MOST_LABELS_ON_A_CPU if given.device.type == "cpu" else MOST_LABELS
    return given.dtype == torch.float64 or not given.numel() or torch.atleast_1d(given).shape[-1] > most
