"""The ways in which people write attention that they train, and a comparison of its gradients with eager's."""

import math

import torch
import torch.nn.functional as F

from gpu_runner.compiler.frontend.training.dropout import as_kernels_draw
from tests.support.training import halves, step, trained

LOWEST = torch.finfo(torch.float32).min


def operands(rows=70, keys=90, size=20, heads=4, shared=4, dtype=torch.float32):
    """Returns queries, keys and values with the heads inside the rows, as projections leave them."""
    shapes = (heads, rows), (shared, keys), (shared, keys)
    return [torch.randn(2, n, count, size).to(dtype).transpose(1, 2) for count, n in shapes]


def padding(keys=90):
    return (torch.arange(keys) < torch.tensor([[keys], [keys // 3]]))[:, None, None]


def from_the_left(rows=70, keys=90):
    """A causal mask over padding at the start, which leaves the first rows nothing in view."""
    return torch.ones(rows, keys, dtype=torch.bool).tril() & (torch.arange(keys) >= 9)


def distances(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def causal(q, k, v):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    return (q @ k.mT * 0.25).masked_fill(distances(q, k) < 0, -math.inf).softmax(-1) @ v


def as_transformers_does(q, k, v, mask):
    k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
    scores = q @ k.mT * 0.25 + torch.where(mask, 0, LOWEST)
    weights = F.dropout(scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype), 0.2)
    return (weights @ v).transpose(1, 2).contiguous()


def capped_window(q, k, v):
    is_hidden = (distances(q, k) < 0) | (distances(q, k) >= 40)
    return (5 * torch.tanh(q @ k.mT / 5)).masked_fill(is_hidden, -math.inf).softmax(-1) @ v


def with_einsum(q, k, v):
    weights = torch.einsum("bqhd,bkhd->bhqk", q.transpose(1, 2) * 0.5, k.transpose(1, 2) * 0.5).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.transpose(1, 2)[..., :12]).flatten(2)


def groups_as_an_axis(q, k, v):
    """Its second matmul has the rows in another order than its first."""
    weights = F.dropout((torch.einsum("bghqd,bgkd->bghqk", q.unflatten(1, (2, 2)), k) / 4).softmax(-1), 0.2)
    return torch.einsum("bghqk,bgkd->bqghd", weights, v).flatten(2)


def alibi(q, k, v):
    slopes = 2 ** -torch.arange(1.0, q.shape[1] + 1)[:, None, None]
    return (q @ k.mT * 0.25 - slopes * distances(q, k).abs()).softmax(-1) @ v


def with_baddbmm(q, k, v, bias):
    q, k, v = (t.flatten(0, 1) for t in (q, k, v))
    return torch.baddbmm(bias.detach(), q, k.mT, beta=0.5, alpha=0.25).softmax(-1) @ v


def frozen(*names):
    def attend(q, k, v):
        given = {"q": q, "k": k, "v": v}
        return causal(*(t.detach() if name in names else t for name, t in given.items()))

    return attend


def under_autocast(attend):
    def mixed(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return attend(*args)

    return mixed


def library(**options):
    return lambda q, k, v, mask=None: F.scaled_dot_product_attention(q, k, v, mask, **options)


def checkpointed(attend):
    return lambda *args: torch.utils.checkpoint.checkpoint(lambda *xs: attend(*xs).sin(), *args, use_reentrant=False)


def large_negative(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, torch.where(mask, 0, LOWEST).to(q.dtype))


CASES = {
    "causal, with repeated heads": (causal, lambda: operands(150, 150, shared=2)),
    "transformers' eager attention": (as_transformers_does, lambda: [*operands(shared=2), from_the_left()]),
    "a capped window": (capped_window, lambda: operands(170, 170, 16, 1, 1)),
    "einsum, with narrower values": (with_einsum, operands),
    "einsum, with groups as an axis": (groups_as_an_axis, lambda: operands(shared=2)),
    "ALiBi": (alibi, operands),
    "baddbmm with a frozen bias": (with_baddbmm, lambda: [*operands(), torch.randn(1, 70, 90)]),
    "transposed scores": (lambda q, k, v: (k @ q.mT * 0.25).softmax(-2).mT @ v, operands),
    "one matrix": (lambda q, k, v: (q[0, 0] @ k[0, 0].T * 0.25).softmax(-1) @ v[0, 0], operands),
    "one query": (lambda q, k, v: (q @ k.mT * 0.25).softmax(-1) @ v, lambda: operands(rows=1)),
    "a large fill": (
        lambda q, k, v, mask: (q @ k.mT * 0.25).masked_fill(~mask, -1e9).softmax(-1) @ v,
        lambda: [*operands(), from_the_left()],
    ),
    "frozen keys": (frozen("k"), operands),
    "frozen queries and keys": (frozen("q", "k"), operands),
    "frozen keys and values": (frozen("k", "v"), operands),
    "checkpointed": (checkpointed(causal), operands),
    "bfloat16 under autocast": (under_autocast(causal), lambda: operands(shared=2)),
    "SDPA, causal and grouped": (library(is_causal=True, enable_gqa=True), lambda: operands(shared=2)),
    "SDPA, with rows that see nothing": (library(scale=0.3), lambda: [*operands(), from_the_left()]),
    "SDPA, with a large negative mask": (large_negative, lambda: [*operands(), from_the_left()]),
    "SDPA, with dropout and padding": (library(dropout_p=0.1), lambda: [*operands(), padding()]),
    "SDPA, with dropout, causal and grouped": (
        library(dropout_p=0.1, is_causal=True, enable_gqa=True),
        lambda: operands(shared=2),
    ),
    "SDPA, with dropout, in bfloat16": (library(dropout_p=0.1), lambda: [*operands(dtype=torch.bfloat16), padding()]),
    "SDPA, under autocast": (under_autocast(library(is_causal=True)), operands),
    "SDPA, checkpointed": (checkpointed(library(is_causal=True)), operands),
}


def agrees_with_eager(attend, args, ours=None, tolerance=2e-5, **options):
    """Compares the result and the gradients with float64's, under the same dropout masks. Returns what was compiled."""
    ours = ours or trained(attend, **options)
    torch.manual_seed(1)
    found = step(ours, attend, args)
    wide = [t.double() if t.is_floating_point() else t for t in args]
    torch.manual_seed(1)
    with as_kernels_draw(halves(ours)[0].compiled.program.graph):
        expected = step(attend, attend, wide)
    tolerance = 2e-2 if found[0].dtype == torch.bfloat16 else tolerance
    for k, (own, right) in enumerate(zip(found, expected, strict=True)):
        limits = {"rtol": 0, "atol": tolerance * float(right.detach().nan_to_num(0, 0, 0).abs().max())}
        torch.testing.assert_close(own.double(), right, **limits, equal_nan=True, msg=lambda t, k=k: f"result {k}: {t}")
    return ours


def templates_of(ours):
    """Names the templates of each half, and any matmul or attention that is left to PyTorch."""

    def heavy(steps):
        calls = [step.node.op for step in steps if hasattr(step, "node") and step.why.library]
        return calls + [type(step.template).__name__ for step in steps if getattr(step, "template", None)]

    return [heavy(half.compiled.program.steps) for half in halves(ours)]
