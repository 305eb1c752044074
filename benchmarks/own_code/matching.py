"""Matches a detector's anchors to the ground truth."""

from torch import Tensor

from benchmarks.own_code.geometry import box_area, intersection


def box_iou(a: Tensor, b: Tensor, mask: Tensor | None = None, eps: float = 1e-7) -> Tensor:
    """Returns the IoU of each box in `a` with each in `b`, and 0 for the pairs that `mask` leaves out."""
    overlap = intersection(a, b)
    union = box_area(a)[:, None] + box_area(b) - overlap
    iou = overlap / union.clamp(min=eps)
    if mask is not None:
        iou = iou.masked_fill(~mask, 0.0)
    return iou
