"""Which losses become `linear_cross_entropy`, and in which form. The rewritten graphs run in PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from gpu_runner.compiler.frontend.decompositions import decomposing
from gpu_runner.compiler.frontend.training.partitioning import differentiating, partition
from tests.support.sweeps import sampled
from tests.support.training import step

CLASSES, WIDTH = 1100, 12
OPERATOR = torch.ops.fusewright.linear_cross_entropy.default
SHARES = torch.rand(CLASSES, generator=torch.Generator().manual_seed(0))
FROZEN = torch.randn(CLASSES, WIDTH, generator=torch.Generator().manual_seed(1))


def flat(z, y, **options):
    return F.cross_entropy(z.reshape(-1, CLASSES), y.reshape(-1), **options)


def capped(z):
    return torch.tanh(z / 3) * 3


def of_labels(z, y):
    return z.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]


def smoothed(z, y):
    logs = z.log_softmax(-1)
    return -(0.9 * logs.gather(-1, y.clamp(min=0)[..., None])[..., 0] + 0.1 * logs.mean(-1)).mean()


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.view_as(x))
    backward = staticmethod(lambda _, gradient: gradient * -2)


ONCE, TWICE, STORED, NEVER = (1, 0), (1, 1), (0, 1), (0, 0)
"""How often the forward and the backward graph call the operator."""
FORMS = {
    "mean": (lambda h, w, b, y: flat(F.linear(h, w, b), y), ONCE),
    "sum": (lambda h, w, b, y: flat(h @ w.T, y, reduction="sum", weight=SHARES) / 7, ONCE),
    "none": (lambda h, w, b, y: flat(F.linear(h, w, b), y, reduction="none", label_smoothing=0.2), TWICE),
    "masked mean": (
        lambda h, w, b, y: (flat(h @ w.T, y, reduction="none") * (m := y.flatten() % 2)).sum() / m.sum(),
        ONCE,
    ),
    "squared": (lambda h, w, b, y: flat(h @ w.T, y, reduction="none").square().sum(), TWICE),
    "perplexity": (lambda h, w, b, y: (flat(h @ w.T, y) / 9).exp(), ONCE),
    "shifted": (
        lambda h, w, b, y: flat(capped(F.linear(h, w, b))[:, :-1], y[:, 1:], weight=SHARES, label_smoothing=0.1),
        ONCE,
    ),
    "classes second": (lambda h, w, b, y: F.cross_entropy((h @ w.T).mT, y, label_smoothing=0.1), ONCE),
    "time first": (lambda h, w, b, y: flat((h @ w.T).transpose(0, 1) * 0.5, y.T), ONCE),
    "nll_loss": (lambda h, w, b, y: F.nll_loss((h @ w.T + b).log_softmax(-1).flatten(0, 1), y.flatten()), ONCE),
    "gather": (lambda h, w, b, y: of_labels(F.linear(h[:, 1:], w, b), y[:, 1:]).sum(1), TWICE),
    "smoothed by hand": (lambda h, w, b, y: smoothed(h @ w.T, y), ONCE),
    "frozen": (lambda h, w, b, y: flat(F.linear(h[:, 1:], FROZEN), y[:, 1:], reduction="none"), ONCE),
    "only the head": (lambda h, w, b, y: flat(F.linear(h.detach(), w, b), y), ONCE),
    "tied": (lambda h, w, b, y: flat(F.linear(h + F.embedding(y.clamp(min=0), w), w), y), ONCE),
    "weight by columns": (lambda h, w, b, y: flat(h @ w.view(WIDTH, CLASSES), y), ONCE),
    "checkpointed": (lambda h, w, b, y: checkpoint(lambda x: flat(x.sin() @ w.T, y), h, use_reentrant=False), ONCE),
    "returned": (lambda h, w, b, y: (z := capped(F.linear(h, w, b)), flat(z[:, :-1], y[:, 1:])), STORED),
    "returned raw": (lambda h, w, b, y: (z := h @ w.T, flat(z / 2, y, label_smoothing=0.1)), STORED),
    "accuracy": (lambda h, w, b, y: (flat(z := h @ w.T, y), z.argmax(-1) == y), STORED),
    "z-loss": (lambda h, w, b, y: flat(z := h @ w.T, y) + z.logsumexp(-1).square().mean(), STORED),
    "two losses": (lambda h, w, b, y: flat(z := h @ w.T, y) + flat(z, y.flip(0)), STORED),
    "another derivative": (lambda h, w, b, y: flat(Reversed.apply(h @ w.T), y), NEVER),
    "another function": (lambda h, w, b, y: flat((h @ w.T).relu(), y), NEVER),
    "few classes": (lambda h, w, b, y: F.cross_entropy(h.flatten(0, 1) @ w[:9].T, y.flatten() % 9), NEVER),
}


def rewritten(function, **settings):
    """Returns the compiled function, and a list that gets its two graphs."""
    graphs = []

    def keep(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module)

    def backend(module, inputs):
        with decomposing(training=True) as table, differentiating():
            return aot_autograd(fw_compiler=keep, partition_fn=partition, decompositions=table)(module, inputs)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True, **settings), graphs


def arguments(batch=4):
    torch.manual_seed(batch)
    labels = torch.randint(CLASSES, (batch, 17)).masked_fill(torch.rand(batch, 17) < 0.3, -100)
    return torch.randn(batch, 17, WIDTH), torch.randn(CLASSES, WIDTH), torch.randn(CLASSES), labels


def agree(ours, function, args, tolerance=5e-5):
    for found, right in zip(step(ours, None, args), step(function, None, args), strict=True):
        largest = float(right.detach().float().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(found, right, rtol=0, atol=tolerance * largest, equal_nan=True)


def calls_in(graphs):
    return tuple(len(graph.find_nodes(op="call_function", target=OPERATOR)) for graph in graphs)


def computes_logits(graph):
    values = (node.meta.get("val") for node in graph.nodes if node.op == "call_function")
    shapes = ([getattr(getattr(n, "node", 0), "hint", n) for n in v.shape] for v in values if torch.is_tensor(v))
    return any(CLASSES in shape and torch.Size(shape).numel() >= 64 * CLASSES for shape in shapes)


@pytest.mark.parametrize("case", sampled([(name, dynamic) for name in FORMS for dynamic in (False, True)], 3), ids=str)
def test_a_loss_gives_eagers_gradients_without_its_logits(case):
    (function, calls), args = FORMS[case[0]], arguments()
    ours, graphs = rewritten(function)
    if case[1]:
        compiled = ours

        def ours(h, w, b, y):
            torch._dynamo.mark_dynamic(h, 0), torch._dynamo.mark_dynamic(y, 0)
            return compiled(h, w, b, y)

        agree(ours, function, args)
        args = arguments(7)
    agree(ours, function, args)
    assert calls_in(graphs) == calls
    assert calls in (STORED, NEVER) or not any(map(computes_logits, graphs))


@pytest.mark.parametrize("name", sampled(["shifted", "mean", "masked mean", "returned"], 1))
def test_ignored_rows_and_nans_give_what_eager_gives(name):
    function, (h, w, b, y) = FORMS[name][0], arguments()
    ours, graphs = rewritten(function)
    agree(ours, function, (h, w, b, torch.full_like(y, -100)))
    y[1, 3:5] = -100
    for place in ((1, 3, 0), (2, 16, 0)):
        agree(ours, function, (h.index_put(tuple(torch.tensor(place)), torch.tensor(torch.nan)), w, b, y))
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("dtype", "calls"), [(torch.bfloat16, ONCE), pytest.param(torch.float16, TWICE, marks=pytest.mark.sweep)]
)
def test_autocast_is_seen_through(dtype, calls):
    def function(h, w, b, y):
        with torch.autocast("cpu", dtype):
            return flat(capped(F.linear(h, w, b)).float()[:, :-1], y[:, 1:]) * 1024

    ours, graphs = rewritten(function)
    agree(ours, function, arguments(), tolerance=0.03)
    assert calls_in(graphs) == calls


@pytest.mark.sweep
def test_logits_that_are_smaller_than_the_weights_gradient_are_stored():
    function, (*_, b, y) = FORMS["mean"][0], arguments()
    ours, graphs = rewritten(function)
    agree(ours, function, (torch.randn(4, 17, 80), torch.randn(CLASSES, 80), b, y))
    assert calls_in(graphs) == STORED
