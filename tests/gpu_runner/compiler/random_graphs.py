"""Seeded random problems: small graphs over awkward shapes."""

import random

import torch

SIZES = [1, 2, 3, 5, 7, 8, 9, 16, 17, 31, 33, 64, 100]
UNARY = [
    "{}.relu()", "{}.sigmoid()", "{}.tanh()", "{}.erf()", "-{}", "{}.abs()", "F.silu({})", "F.gelu({})", "F.mish({})",
    "F.gelu({}, approximate='tanh')", "({}.abs() + 0.5).log()", "({}.abs() + 0.1).sqrt()", "({}.abs() + 1).rsqrt()",
    "{}.clamp(-4, 3).exp()", "{}.clamp(-1, 0.5)", "{} * 0.3 - 1", "{} ** 2", "F.softplus({})", "F.elu({})",
    "F.leaky_relu({}, 0.2)", "F.hardswish({})", "{}.abs().log1p()", "{}.tanh().expm1()", "{}.tanh().sin()",
]  # fmt: skip
BINARY = ["{} + {}", "{} - {}", "{} * {}", "{} / ({}.abs() + 1)", "torch.maximum({}, {})", "torch.minimum({}, {})"]


def _step(draw, values):
    name = draw.choice(list(values)[-3:])
    shape = values[name].shape
    rank = len(shape)
    other = draw.choice(list(values))
    if not rank or draw.random() < 0.2:
        return draw.choice(UNARY).format(name)
    d = draw.randrange(rank)
    n = shape[d]
    dims = sorted(draw.sample(range(rank), draw.randint(1, rank)))
    keep = draw.random() < 0.6
    start = draw.randrange(n)
    factor = draw.choice([k for k in range(1, n + 1) if n % k == 0])
    return draw.choice(
        [
            *[draw.choice(BINARY).format(name, other)] * 5,
            f"torch.where({name} > {other}, {name}, {other} * 0.5)",
            f"{name} + torch.arange({name}.shape[-1], device={name}.device) / 16",
            f"{name}.permute({draw.sample(range(rank), rank)})",
            f"{name}.flatten({d}, {draw.randint(d, rank - 1)})",
            f"{name}.unflatten({d}, (-1, {factor}))",
            f"{name}.reshape({list(shape)[::-1]})",
            f"{name}[{':, ' * d}{start}:{draw.randint(start + 1, n)}:{draw.randint(1, 3)}]",
            f"{name}.select({d}, {draw.randrange(-n, n)})",
            f"{name}.unsqueeze({d}).expand({[*[-1] * d, 3, *[-1] * (rank - d)]})",
            f"{name}.flip({dims})",
            f"{name}.roll({start}, {d})",
            f"{name}.repeat({[2 if k == d else 1 for k in range(rank)]})",
            f"{name}.chunk(2, {d})[-1]",
            f"torch.cat([{name}, {name}.narrow({d}, 0, {start + 1}) * 2, {other}], {d})",
            f"torch.cat([-{name}, {name}.sigmoid()], {d})",
            f"torch.stack([{name}, {name} + 1], {d})",
            f"F.pad({name}, ({draw.randint(0, 3)}, {draw.randint(0, 3)}), value=0.5)",
            f"{name}.index_select({d}, index.clamp(max={name}.shape[{d}] - 1))",
            f"{name}[{':, ' * d}index.clamp(max={n - 1}) - {n}]",
            f"{name}.gather({d}, {name}.argmax({d}, keepdim=True))",
            f"{name}.triu({draw.randint(-1, 1)})",
            f"{name}.{draw.choice(['sum', 'mean', 'amax', 'amin'])}({dims}, keepdim={keep})",
            f"{name} - {name}.{draw.choice(['mean', 'amax'])}({dims}, keepdim=True)",
            f"{name}.var({dims}, correction=0, keepdim={keep})",
            f"{name}.norm(dim={d}, keepdim={keep})",
            f"{name}.logsumexp({d}, keepdim={keep})",
            f"{name}.min({d}, keepdim={keep}).values",
            f"{name}.softmax({d})",
            f"{name}.log_softmax({d})",
            f"{name}.cumsum({d})",
            f"F.layer_norm({name}, {name}.shape[{max(d, 1)}:], eps=0.1)",
            f"F.max_pool2d({name}, 3, {draw.randint(1, 2)}, 1)",
            f"F.avg_pool2d({name}, 2, padding=1, count_include_pad={keep})",
        ]
    )


def random_problem(seed, dtype="float32", steps=9):
    draw = random.Random(seed)
    shape = [draw.choice(SIZES) for _ in range(draw.randint(1, 4))]
    while torch.Size(shape).numel() > 6000:
        shape[shape.index(max(shape))] = draw.choice(SIZES[:7])
    broadcast = [n if draw.random() < 0.6 else 1 for n in shape][draw.randrange(len(shape)) :]
    transposed = len(shape) > 2 and draw.random() < 0.3
    first = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
    values = {"a": torch.randn(shape), "b": torch.randn(broadcast)}
    lines, unread = [], []
    while len(lines) < steps:
        text = _step(draw, values)
        try:
            value = eval(text, {"torch": torch, "F": torch.nn.functional, "index": torch.arange(5), **values})
        except (RuntimeError, IndexError):
            continue
        if 0 < value.numel() <= 20000 and value.dim() <= 5:
            name = f"v{len(lines)}"
            values[name] = value
            unread = [v for v in unread if v not in text] + [name]
            lines.append(f"        {name} = {text}\n")
    return f"""import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def forward(self, a, b, index):
{"".join(lines)}        return {", ".join(unread)}


def get_inputs():
    a = torch.randn({first}, dtype=torch.{dtype}){".mT" if transposed else ""}
    return [a, torch.randn({broadcast}, dtype=torch.{dtype}), torch.randint(0, 100, (5,))]
"""
