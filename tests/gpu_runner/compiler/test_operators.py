"""Each family of operators, on every input set, with nothing left to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.generating import SCHEDULES, generate, problem

X, XY = "torch.randn(5, 37)", "torch.randn(5, 37), torch.randn(5, 37)"
CUBE = "torch.randn(3, 10, 7, 19)"
CASES = {
    "transcendentals": ("x: return x.exp(), x.abs().log(), x.tanh(), x.erf(), x.expm1(), x.abs().log1p()", X),
    "activations": ("x: return F.gelu(x), F.silu(x), F.mish(x), F.softplus(x), F.elu(x), F.hardsigmoid(x)", X),
    "broadcasting": ("a, b, c: return a * b - c", "torch.randn(4, 1, 9), torch.randn(6, 1), torch.randn(())"),
    "views": ("x: return x.permute(0, 3, 1, 2).reshape(3, -1, 7)[:, 3::2, 1:] * 2", CUBE),
    "cat": ("x, y: return torch.cat([x.relu(), y[:, 5:], x[:, :3] * 2], 1)", XY),
    "gather": ("x, i: return x.gather(1, i) + x[:, :4]", f"{X}, torch.randint(0, 37, (5, 4))"),
    "outer axes": ("x: return x.sum((0, 2)), x.amax(1), x.mean((1, 3), keepdim=True)", CUBE),
    "everything reduced": ("x, y: return F.mse_loss(x, y), x.max()", XY),
    "moments": ("x: return x.mean(0), x.var(0), x.std(1)", "torch.randn(40, 21)"),
    "softmax": ("x: return x.softmax(1), x.log_softmax(-1)", CUBE),
    "argmax": ("x: return x.argmax(1), x.min(0).indices", X),
    "cross entropy": ("x, t: return F.cross_entropy(x, t)", f"{X}, torch.randint(0, 37, (5,))"),
    "scan": ("x: return x.cumsum(1), x.cumsum(3), x.logcumsumexp(1), x.logcumsumexp(3)", CUBE),
    "other scans": (
        "x: return x.tanh().cumprod(1), x.cumprod(3), *x.cummax(1), *x.cummin(3), x.flip(3).cumsum(3).flip(3)",
        CUBE,
    ),
    "large windows": (
        "x: return F.avg_pool2d(x, (6, 9), 2, 3), F.max_pool2d(x, 4), F.max_pool1d(x.flatten(2), 60, 3, 5)",
        CUBE,
    ),
    "uneven windows": (
        "x: return F.adaptive_avg_pool2d(x, (3, 7)), *F.adaptive_max_pool2d(x, (4, 11), True), "
        "F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 4, 3, 2, True, False), "
        "*F.max_pool2d(x, 2, 2, 1, 1, True, True)",
        CUBE,
    ),
    "padded lines": (
        "x: return self.c(x), F.max_pool1d(x, 3, 2, 1), F.pad(x, (3, 9), 'reflect'), F.pad(x, (2, 1), value=4.0)",
        "torch.randn(2, 3, 151)",
        "self.c = nn.Conv1d(3, 3, 4, padding=3, groups=3)",
    ),
    "narrow integers": (
        "a, b, c: return a / 255, (a * 3 + a) > 300, (b * 5).sum(1), c * c - b, a.argmax(1), (b + 100).abs(), a.any(0)",
        ", ".join(f"torch.randint(-30000, 30000, (5, 37)).to(torch.{t})" for t in ("uint8", "int8", "int16")),
    ),
    "rounding": (
        "x, i: return i // 7, i % 7, i.fmod(5), (i << 3) ^ (i >> 2), (i / 2).round(), "
        "i.float() % -3, i.float() // 2.5, x.diagonal(2) + 1, x.tril(3)",
        f"{X}, torch.randint(-99, 99, (5, 37))",
    ),
    "norms": ("x: return self.a(x), self.b(x)", CUBE, "self.a, self.b = nn.LayerNorm(19), nn.GroupNorm(2, 10)"),
    "pooling": ("x: return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)", CUBE),
    "bfloat16": (
        "x: return (x * x.float().pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)",
        X + ".bfloat16()",
    ),
    "a strided input": ("x: return x.sigmoid().sum(-1)", "torch.randn(6, 20, 9).transpose(1, 2)"),
    "scalar arguments": ("x, k, name: return x * k if name == 'mul' else x", f"{X}, 2.5, 'mul'"),
}


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name):
    generated = generate(problem(*CASES[name]), schedule=SCHEDULES[list(CASES).index(name) % 3])
    assert not generated.program.partition().delegated
    generated.check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name):
    generate(problem(*CASES[name]), "triton", SCHEDULES[list(CASES).index(name) % 3], "cuda").check()


def test_gemm_stays_a_library_call_between_fused_nests():
    generated = generate(problem("x: return F.gelu(self.fc(x.tanh())) * 2", X, "self.fc = nn.Linear(37, 11)"))
    partition = generated.program.partition()
    assert [op.library for op in partition.delegated] == [True]
    assert len(partition.regions) == 2
    generated.check()


def test_an_unsupported_operator_is_left_to_pytorch_with_its_line():
    generated = generate(problem("x: return (x * 2).mode(1).values.relu()", X))
    (left,) = generated.program.partition().delegated
    assert (left.op, left.line, left.library) == ("aten.mode.default", 12, False)
    generated.check()


def test_an_extern_call_gets_the_contiguous_copy_that_eager_makes():
    body = "w, i: return F.embedding_bag(i, w, torch.tensor([0, 2]), mode='max') * 2"
    generate(problem(body, "torch.randn(9, 5), torch.randint(9, (10,))[::2]")).check(["normal"], other_batches=False)


@torch.no_grad()
def test_gelu_keeps_its_relative_accuracy_in_the_negative_tail():
    model, x = generate(problem("x: return F.gelu(x)", "torch.rand(50)")).model(), torch.linspace(-5, 9, 100_001)
    torch.testing.assert_close(model(x), F.gelu(x.double()).float(), rtol=2e-5, atol=0)


@pytest.mark.parametrize("body", ["x.mean(0), x.var(0)", "x.log_softmax(1)[:, 0]"])
def test_a_split_two_pass_statistic_reads_its_input_in_one_nest(body):
    generated = generate(problem(f"x: return {body}", "torch.randn(40, 100)"), schedule=SCHEDULES[1])
    loops = [p for nest in generated.program.nests for p in nest.inner_loops if p.reductions]
    readers = {nest for nest in generated.program.nests for p in nest.inner_loops[:-1] if "x" in loaded_by(p)}
    assert len(loops) > 2 and len(readers) == 1


def loaded_by(loop):
    return {node.attr.name for node in loop.body if node.op == "load"}


def test_a_norm_and_its_neighbours_cross_memory_once():
    source = problem("x, y: return F.layer_norm(x + y, [37]).relu(), x + y", XY)
    (region,) = generate(source).program.partition().regions
    assert (region.bytes_read, region.bytes_written) == (2 * 5 * 37 * 4,) * 2


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        ("exp", -87, 88),
        ("log", 1e-30, 1000.0),
        ("tanh", -10, 10),
        ("erf", -5, 5),
        ("log1p", -0.99, 9),
        ("expm1", -3, 3),
        ("expm1", -30, 88.7),
    ],
)
@torch.no_grad()
def test_vector_functions_are_within_a_few_ulps(function, low, high):
    model = generate(problem(f"x: return x.{function}()", "torch.rand(50)")).model()
    special = torch.tensor([0, 1e-40, 1e-20, 1, -1, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.linspace(low, high, 200_001), special])
    exact = getattr(x.double(), function)().float()
    torch.testing.assert_close(model(x), exact, rtol=6e-7, atol=1e-38, equal_nan=True)


@torch.no_grad()
def test_the_quicker_exponentials_hold_over_their_whole_range():
    source = problem("x: return x.sigmoid(), x.softmax(1), F.gelu(x), F.softplus(x)", "torch.rand(50, 16)")
    generated = generate(source)
    x = torch.linspace(-85, 100, 160_000).view(16, -1).t().contiguous()
    for own, exact, floor in zip(
        generated.model()(x), generated.reference.model(x.double()), (0, 1e-37, 1e-9, 0), strict=True
    ):
        torch.testing.assert_close(own, exact.float(), rtol=1e-5, atol=floor)
