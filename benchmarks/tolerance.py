"""How much of its allowance each of a set of right and wrong computations takes, in each precision.

The computations imitate, in PyTorch, the roundings and the mistakes of real kernels.
"""

import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.cases import INPUT_SETS
from gpu_runner.problem.precision import cut_to_tf32
from gpu_runner.verify.reference.reference import Reference
from gpu_runner.verify.tolerance import compare

Round = Callable[[Tensor], Tensor]
Imitation = Callable[[Tensor, Tensor, Round], Tensor]
"""Takes two float32 matrices, and a function that rounds to the precision under test."""
PRECISIONS = ("float32", "float16", "bfloat16", "tf32")


class Family(NamedTuple):
    reference: str
    right: dict[str, Imitation]
    wrong: dict[str, Imitation]


def _running(terms: Tensor, rounded: Round, block: int = 1) -> Tensor:
    total = torch.zeros_like(terms[..., :1])
    for part in terms.split(block, -1):
        total = rounded(total + part.sum(-1, keepdim=True))
    return total


def _exp(x: Tensor) -> Tensor:
    return (x - x.amax(-1, keepdim=True)).exp()


def _normed(x: Tensor, mean: Tensor, variance: Tensor, eps: float = 1e-5) -> Tensor:
    return (x - mean) * (variance + eps).rsqrt()


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(-1, keepdim=True), x.var(-1, correction=0, keepdim=True)


def _bits(x: Tensor, kept: int) -> Tensor:
    dropped = 23 - kept
    return ((x.contiguous().view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


def _coarser(x: Tensor, rounded: Round) -> Tensor:
    """As the next cheaper type would hold it: float16 for float32, bfloat16 for float16, and fp8 for bfloat16."""
    kept = next(bits for bits in (7, 10, 23) if rounded(torch.tensor(1 + 2.0 ** -(bits + 1))) == 1 or bits == 23)
    return _bits(x, {23: 10, 10: 7, 7: 3}[kept])


def _unrounded(x: Tensor) -> Tensor:
    return x


FAMILIES = {
    "softmax": Family(
        "a.softmax(-1)",
        {
            "rounded once": lambda a, b, r: a.softmax(-1),
            "exponentials stored": lambda a, b, r: r(_exp(a)) / r(_exp(a)).sum(-1, keepdim=True),
            "summed in order": lambda a, b, r: _exp(a) / _running(_exp(a), _unrounded),
        },
        {
            "coarser inputs": lambda a, b, r: _coarser(a, r).softmax(-1),
            "last term missed": lambda a, b, r: _exp(a) / _exp(a)[:, :-1].sum(-1, keepdim=True),
            "padded with zeros": lambda a, b, r: functional.pad(a, (0, 12)).softmax(-1)[:, :-12],
        },
    ),
    "layer norm": Family(
        "torch.nn.functional.layer_norm(a, [500]) * b",
        {
            "rounded once": lambda a, b, r: _normed(a, *_moments(a)) * b,
            "normalised values stored": lambda a, b, r: r(_normed(a, *_moments(a))) * b,
        },
        {
            "no epsilon": lambda a, b, r: _normed(a, *_moments(a), eps=0) * b,
            "mean stored": lambda a, b, r: _normed(a, _coarser(_moments(a)[0], r), _moments(a)[1]) * b,
            "coarser result": lambda a, b, r: _coarser(_normed(a, *_moments(a)) * b, r),
        },
    ),
    "gate": Family(
        "torch.nn.functional.gelu(a) * b",
        {
            "rounded once": lambda a, b, r: functional.gelu(a) * b,
            "every step rounded": lambda a, b, r: r(r(a * 0.5) * r(1 + torch.erf(a * 0.5**0.5))) * b,
        },
        {
            "sigmoid for erf": lambda a, b, r: a * torch.sigmoid(1.702 * a) * b,
            "coarser inputs": lambda a, b, r: functional.gelu(_coarser(a, r)) * b,
        },
    ),
    "product": Family(
        "a @ b.t()",
        {
            "rounded once": lambda a, b, r: a @ b.t(),
            "summed in order": lambda a, b, r: _running(a[:, None] * b, _unrounded)[..., 0],
        },
        {
            "coarser sum": lambda a, b, r: _running(a[:, None] * b, lambda t: _coarser(t, r), 16)[..., 0],
            "coarser inputs": lambda a, b, r: _coarser(a, r) @ _coarser(b, r).t(),
            "last term missed": lambda a, b, r: a[:, :-1] @ b[:, :-1].t(),
        },
    ),
    "argmax": Family(
        "(a * b + a).argmax(-1)",
        {
            "rounded once": lambda a, b, r: (a.double() * b + a).float().argmax(-1),
            "scores stored": lambda a, b, r: r(a * b + a).argmax(-1),
        },
        {"last term missed": lambda a, b, r: (a * b + a)[:, :-1].argmax(-1)},
    ),
}
TF32 = Family(
    "a @ b.t()",
    {
        "float32": lambda a, b, r: a @ b.t(),
        "truncated": lambda a, b, r: cut_to_tf32(a) @ cut_to_tf32(b).t(),
        "rounded": lambda a, b, r: _bits(a, 10) @ _bits(b, 10).t(),
    },
    {
        "bfloat16 inputs": lambda a, b, r: _bits(a, 7) @ _bits(b, 7).t(),
        "float16 sum": lambda a, b, r: _running(a[:, None] * b, lambda t: _bits(t, 10))[..., 0],
        "last term missed": lambda a, b, r: a[:, :-1] @ b[:, :-1].t(),
    },
)
_PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, a, b):
        return {}
def get_inputs():
    return [torch.rand(48, 500).to(torch.{dtype}), torch.rand(48, 500).to(torch.{dtype})]
"""


@torch.no_grad()
def shares(precision: str, seed: int) -> Iterator[tuple[str, bool, float]]:
    """Each computation's name, whether it is right, and the largest share that it took on any input set."""
    dtype = "float32" if precision == "tf32" else precision

    def rounded(values: Tensor) -> Tensor:
        return values.to(getattr(torch, dtype)).float()

    for title, family in ({"product": TF32} if precision == "tf32" else FAMILIES).items():
        with tempfile.TemporaryDirectory() as folder:
            problem = Problem(source=_PROBLEM.format(family.reference, dtype=dtype), tf32=precision == "tf32")
            (reference := Reference("cpu", folder)).load(problem.model_dump_json())
        cases = [(reference.case(name, seed + k, {}), kind.stress) for k, (name, kind) in enumerate(INPUT_SETS.items())]
        for is_right, imitations in ((True, family.right), (False, family.wrong)):
            for name, imitate in imitations.items():
                used = 0.0
                for case, stress in cases:
                    if not isinstance(case, str):
                        (expected,), (a, b) = case["expected"], case["inputs"]
                        result = imitate(a.float(), b.float(), rounded).to(expected["dtype"])
                        used = max(used, compare(result, expected, stress).used)
                yield f"{title}, {name}", is_right, used


def main() -> None:
    for precision in PRECISIONS:
        found: dict[tuple[bool, str], list[float]] = {}
        for seed in range(0, 500, 100):
            for name, is_right, used in shares(precision, seed):
                found.setdefault((is_right, name), []).append(used)
        for (is_right, name), used_by_seed in sorted(found.items(), reverse=True):
            bound = (
                f"right, at most {max(used_by_seed):.2f}" if is_right else f"wrong, at least {min(used_by_seed):.2f}"
            )
            print(f"{precision:9} {name:38} {bound}")


if __name__ == "__main__":
    main()
