"""The operator that stands for a linear layer, a log-softmax, and their gradients."""

import torch
from torch import Tensor


@torch.library.custom_op("fusewright::linear_cross_entropy", mutates_args=())
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    results: str,
    scale: float = 1.0,
    cap: float = 0.0,
    bias: Tensor | None = None,
    class_weights: Tensor | None = None,
    wanted: Tensor | None = None,
    on_label: Tensor | None = None,
    on_all: Tensor | None = None,
    logits: Tensor | None = None,
    upstream: Tensor | None = None,
    is_final: bool = False,
) -> list[Tensor]:
    """Returns those of five tensors that `results` names, with spaces between.

    The logits are `hidden @ weight.T + bias`, times `scale`, and then `cap * tanh(...)` of that unless `cap` is 0.

    - `picked` is each row's log-probability at its label, and `spread` the sum of them all, by `class_weights`. They
      are arbitrary in rows that are not `wanted`.
    - `d_hidden`, `d_weight` and `d_bias` are gradients. `on_label` is the gradient of `picked`, and `on_all` that of
      `spread`. A row whose label is -1 has no part in the loss.

    `logits` spares the first matmul, and `upstream` is a further gradient of that tensor. It is taken after the scale
    and the cap if it `is_final`, and before them otherwise.
    """
    x, w = hidden.float(), weight.float()
    z = torch.nn.functional.linear(x, w, bias) if logits is None else logits.float()
    if logits is None or not is_final:
        z = cap * torch.tanh(z * scale) if cap else z * scale
    shares = torch.ones_like(z[0]) if class_weights is None else class_weights
    logs, places = z.log_softmax(1), labels.clamp(min=0)[:, None]
    found = {"picked": logs.gather(1, places)[:, 0], "spread": (logs * shares).sum(1)}
    if on_label is not None:
        d = torch.zeros_like(z) if on_all is None else on_all[:, None] * shares
        d = d.scatter_add(1, places, on_label[:, None])
        d = (d - logs.exp() * d.sum(1, keepdim=True)).where(labels[:, None] >= 0, 0)
        slope, extra = scale * (cap - z * z / cap) if cap else scale, 0 if upstream is None else upstream.float()
        d = (d + extra) * slope if is_final else d * slope + extra
        found |= {"d_hidden": (d @ w).to(hidden.dtype), "d_weight": d.T @ x, "d_bias": d.sum(0)}
    return [found[name].contiguous() for name in results.split()]


@linear_cross_entropy.register_fake
def _(hidden: Tensor, weight: Tensor, labels: Tensor, results: str, *_: object, **__: object) -> list[Tensor]:
    shapes = {"d_hidden": hidden.shape, "d_weight": weight.shape, "d_bias": weight.shape[:1]}
    dtypes = {name: hidden.dtype if name == "d_hidden" else torch.float32 for name in results.split()}
    return [hidden.new_empty(shapes.get(name, hidden.shape[:1]), dtype=dtype) for name, dtype in dtypes.items()]
