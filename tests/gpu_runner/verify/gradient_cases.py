"""Problems to differentiate, each with float32 backward passes that are right in ways of their own, and wrong ones."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.support.generating import problem


class Pair(NamedTuple):
    problem: str
    right: list
    wrong: list
    """Each function takes the reference's module, for its parameters, and then the inputs."""


def function(forward, backward):
    """Returns an autograd.Function's `apply`. `backward` takes the upstream gradient, the result and the operands."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *operands):
            result = forward(*operands)
            ctx.save_for_backward(result, *operands)
            return result

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Custom.apply


def blurred(x):
    """Differs from x by a fifth of the tolerance, so that it often falls on the other side of a kink."""
    error = torch.rand(x.shape, generator=torch.Generator().manual_seed(5)) * 2 - 1
    return x + (4e-6 * error * x.detach().nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()).to(x.dtype)


def relu(mask):
    return function(torch.relu, lambda g, y, x: g * mask(x))


def serial_sum(terms):
    """Sums over the first axis one term after another, in float32. PyTorch's own sums are more accurate."""
    return torch.from_numpy(terms.contiguous().numpy().cumsum(0, dtype="float32")[-1].copy())


def layer_norm(centres=1.0, scales=1.0, rows=slice(None)):
    """Its backward pass is in terms of x and not of the normalised x, which cancels more."""

    def backward(g, y, x, weight, bias):
        mean = x.mean(-1, keepdim=True)
        rstd = ((x - mean).square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        gw = g * weight
        a, b = (serial_sum(t.T)[:, None] / x.shape[-1] for t in (gw, gw * x))
        slope = scales * (a * mean - b) * rstd**3
        dx = gw * rstd + slope * x - (slope * mean + centres * a * rstd)
        return dx, serial_sum((g * (x - mean) * rstd)[rows]), serial_sum(g)

    apply = function(lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias), backward)
    return lambda m, x: apply(x, m.norm.weight, m.norm.bias)


def batch_norm(norm, x, through_the_mean=True):
    mean = x.mean((0, 2, 3), keepdim=True)
    centred = x - (mean if through_the_mean else mean.detach())
    scale = (centred.square().mean((0, 2, 3), keepdim=True) + norm.eps).rsqrt() * norm.weight[:, None, None]
    return centred * scale + norm.bias[:, None, None]


def add_bias(x, bias):
    def backward(g, *_):
        return g, serial_sum(g.movedim(1, -1).flatten(0, -2))

    return function(lambda x, bias: x + bias[:, None, None], backward)(x, bias)


def flash(keeps=1.0):
    """Recomputes the weights from their logsumexp, and takes the softmax's sum from the output."""

    def scores(q, k):
        return (q @ k.mT / 4).masked_fill(torch.ones(24, 24).triu(1).bool(), -torch.inf)

    def backward(g, out, q, k, v):
        weights = (scores(q, k) - scores(q, k).logsumexp(-1, keepdim=True)).exp()
        ds = weights * (g @ v.mT - keeps * (g * out).sum(-1, keepdim=True)) / 4
        return ds @ k, ds.mT @ q, weights.mT @ g

    apply = function(lambda q, k, v: scores(q, k).softmax(-1) @ v, backward)
    return lambda m, q, k, v: apply(q, k, v)


def softmax(keeps=1.0):
    def backward(g, y, x):
        return g * y - keeps * y * serial_sum((g * y).T)[:, None]

    return lambda m, x: function(lambda x: x.softmax(-1), backward)(x)


def cross_entropy(counts_all=False):
    def backward(g, loss, x, labels):
        kept = labels != -100
        slopes = (x - x.logsumexp(-1, keepdim=True)).exp() - F.one_hot(labels.clamp(min=0), x.shape[-1])
        return slopes.where(kept[:, None], 0) * (g / (len(x) if counts_all else kept.sum())), None

    return lambda m, x, labels: function(F.cross_entropy, backward)(m.head(x), labels)


def row_max(shares):
    return lambda m, x: function(lambda x: x.amax(-1), lambda g, y, x: g[:, None] * shares(x == y[:, None]))(x)


def any_one(tied):
    order = torch.rand(tied.shape, generator=torch.Generator().manual_seed(5)) + 1
    return F.one_hot((tied * order).argmax(-1), tied.shape[-1])


def windows(x, side):
    return x.unfold(2, side, 2).unfold(3, side, 2).flatten(-2)


def every_tied(x):
    return function(lambda x: x.amax(-1), lambda g, y, x: g[..., None] * (x == y[..., None]))(x)


def clamp(mask):
    return lambda m, x: function(lambda x: x.clamp(-2, 1), lambda g, y, x: g * mask(x))(x * 1)


def maximum(first, second):
    apply = function(torch.maximum, lambda g, y, a, b: (g * first(a, b), g * second(a, b)))
    return lambda m, a, b: apply(a, b)


def routed(weights, experts):
    """Of two experts that tie, it takes the last."""
    chosen = len(experts) - 1 - weights.flip(-1).argsort(dim=-1, descending=True, stable=True)[:, :2]
    return (weights.gather(1, chosen)[..., None] * experts[chosen]).sum(1)


def in_float32(linear, x):
    return F.linear(x.float(), linear.weight.float(), linear.bias.float())


_BATCH_NORM = "self.norm = nn.BatchNorm2d({}, track_running_stats=False)"
PAIRS = {
    "layer norm": Pair(
        problem("x: return self.norm(x)", "torch.randn(300, 96)", "self.norm = nn.LayerNorm(96)"),
        [layer_norm()],
        [layer_norm(centres=0), layer_norm(scales=96 / 95), layer_norm(rows=slice(-1))],
    ),
    "softmax": Pair(problem("x: return x.softmax(-1)", "torch.randn(40, 200)"), [softmax()], [softmax(0.999)]),
    "attention": Pair(
        problem(
            "q, k, v: return (q @ k.mT / 4).masked_fill(torch.ones(24, 24).triu(1).bool(), -torch.inf).softmax(-1) @ v",
            "*torch.randn(3, 1, 2, 24, 16)",
        ),
        [flash()],
        [flash(0.999)],
    ),
    "cross-entropy": Pair(
        problem(
            "x, labels: return F.cross_entropy(self.head(x), labels)",
            "torch.randn(64, 24), torch.randint(200, (64,)).masked_fill(torch.arange(64) == 7, -100)",
            "self.head = nn.Linear(24, 200)",
        ),
        [cross_entropy()],
        [cross_entropy(counts_all=True)],
    ),
    "a bias before batch norm": Pair(
        problem(
            "x: return self.norm(x + self.bias[:, None, None])",
            "torch.randn(8, 3, 24, 24)",
            _BATCH_NORM.format(3) + "; self.bias = nn.Parameter(torch.zeros(3))",
        ),
        [lambda m, x: batch_norm(m.norm, add_bias(x, m.bias))],
        [lambda m, x: batch_norm(m.norm, add_bias(x, m.bias), through_the_mean=False)],
    ),
    "batch norm and ReLU": Pair(
        problem(
            "x, skip: return torch.relu(self.norm(x) + skip)", "*torch.randn(2, 8, 16, 32, 32)", _BATCH_NORM.format(16)
        ),
        [lambda m, x, skip: relu(lambda z: blurred(z) >= 0)(batch_norm(m.norm, x) + skip)],
        [
            lambda m, x, skip: relu(lambda z: z > 1e-3)(m.norm(x) + skip),
            lambda m, x, skip: torch.relu(batch_norm(m.norm, x, through_the_mean=False) + skip),
        ],
    ),
    "an inner ReLU": Pair(
        problem(
            "x: return self.b(self.a(x).relu_())",
            "torch.randn(512, 32)",
            "self.a, self.b = nn.Linear(32, 256, bias=False), nn.Linear(256, 20)",
        ),
        [lambda m, x: m.b(relu(lambda z: (blurred(z).sign() + 1) / 2)(m.a(x)))],
        [lambda m, x: m.b(relu(lambda z: z > 1e-3)(m.a(x)))],
    ),
    "ReLU6 in place": Pair(
        problem("x: return F.relu6(x * 3, inplace=True)", "torch.randn(40, 50)"),
        [lambda m, x: (x * 3).clamp(0, 6)],
        [lambda m, x: function(F.relu6, lambda g, y, z: g * (z > 0))(x * 3)],
    ),
    "clamp": Pair(
        problem("x: return x.clamp(-2, 1)", "torch.randn(40, 50)"),
        [clamp(lambda x: (x > -2) & (x <= 1))],
        [clamp(lambda x: ((x > -2) & (x < 1)) + 2 * (x == 1))],
    ),
    "an L1 loss": Pair(
        problem("x, y: return F.l1_loss(x, y)", "*torch.randn(2, 40, 50)"),
        [lambda m, x, y: torch.where(x >= y, x - y, y - x).mean()],
        [lambda m, x, y: function(torch.abs, lambda g, y, z: g * z / y)(x - y).mean()],
    ),
    "maximum": Pair(
        problem("a, b: return torch.maximum(a, b)", "*torch.randn(2, 40, 50)"),
        [maximum(torch.ge, torch.lt), maximum(torch.gt, torch.le)],
        [maximum(torch.ge, torch.le), maximum(torch.gt, torch.lt)],
    ),
    "amax": Pair(
        problem("x: return x.amax(-1)", "torch.randn(40, 300)"),
        [row_max(any_one)],
        [row_max(lambda tied: tied)],
    ),
    "max with indices": Pair(
        problem("x: return x.max(-1).values", "torch.randn(40, 300)"),
        [row_max(any_one), lambda m, x: x.amax(-1)],
        [row_max(lambda tied: tied)],
    ),
    "ReLU and max-pool": Pair(
        problem(
            "x: return F.max_pool2d(F.relu(x + self.bias), 3, 2)",
            "torch.randn(2, 4, 21, 21)",
            "self.bias = nn.Parameter(torch.zeros(4, 1, 1))",
        ),
        [
            lambda m, x: windows((x + m.bias).clamp(min=0), 3).amax(-1),
            lambda m, x: F.relu(windows(x + m.bias, 3).flip(-1).max(-1).values),
        ],
        [lambda m, x: every_tied(windows(F.relu(x + m.bias), 3))],
    ),
    "ReLU and amax": Pair(
        problem("x: return (x - 2).relu().amax(-1)", "torch.randn(60, 20)"),
        [lambda m, x: (x.max(-1).values - 2).relu()],
        [lambda m, x: relu(torch.ones_like)(x.max(-1).values - 2)],
    ),
    "a router": Pair(
        problem(
            "x: w, chosen = self.gate(x).softmax(-1).topk(2); return (w[..., None] * self.experts[chosen]).sum(1)",
            "torch.randn(30, 16)",
            "self.gate, self.experts = nn.Linear(16, 6, bias=False), nn.Parameter(torch.randn(6, 16))",
        ),
        [lambda m, x: routed(m.gate(x).softmax(-1), m.experts)],
        [lambda m, x: routed(softmax(0.9)(m, m.gate(x)), m.experts)],
    ),
    "bfloat16": Pair(
        problem(
            "x: return self.b(self.a(x).relu())",
            "torch.randn(64, 32).bfloat16()",
            "self.a, self.b = nn.Linear(32, 64).bfloat16(), nn.Linear(64, 32).bfloat16()",
        ),
        [lambda m, x: in_float32(m.b, in_float32(m.a, x).relu()).bfloat16()],
        [lambda m, x: m.b(relu(lambda z: z > 0.2)(m.a(x)))],
    ),
    "convolution and batch norm": Pair(
        problem(
            "x: return self.norm(self.conv(x))",
            "torch.rand(4, 3, 20, 20)",
            _BATCH_NORM.format(6) + "; self.conv = nn.Conv2d(3, 6, 3)",
        ),
        [lambda m, x: batch_norm(m.norm, add_bias(F.conv2d(x, m.conv.weight), m.conv.bias))],
        [lambda m, x: batch_norm(m.norm, m.conv(x), through_the_mean=False)],
    ),
}
