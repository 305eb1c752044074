"""Shape hints and listed cases: how they are read, the kernels made for them, and the gate that samples them."""

import functools

import pytest
import torch

from agent_runtime.contracts.jobs import TuneJob, VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import InputError
from gpu_runner.problem.hints import Family, read_hints
from gpu_runner.problem.loading import run_module
from tests.support.generating import problem
from tests.support.timings import fewest_repeats

LAYER_NORM = """import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.norm = nn.LayerNorm(n)

    def forward(self, x):
        return self.norm(x).relu()

n = 96  # @hint: n in range(1, 700)

def get_inputs():
    return [torch.randn(6, n)]

def get_init_inputs():
    return [n]
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    fewest_repeats(monkeypatch)


def hinted(body, inputs, *hints, init="pass"):
    return problem(body, inputs, init) + "\nn, m = 32, 24\n" + "".join(f"# @hint: {hint}\n" for hint in hints)


def listed(body, *cases):
    return problem(body, "").replace(
        "get_inputs():\n    return []", f"get_inputs_dyn_list():\n    return [{', '.join(cases)}]"
    )


@functools.cache
def generated(runner, source):
    found = runner.inspect(Problem(source=source, dsl="cpp"))
    assert found.obstacle is None
    return found, runner.tune(TuneJob(prepared=found.prepared, graph=found.graph, schedules=(Schedule(),))).source


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("# @hint: n in range(16, 20)", [16, 17, 18, 19, 20]),
        ("#@hint:n in range(16, 64, step=16)  # tiles", [16, 32, 48, 64]),
        ("x = 1  # rows  # @Hint: n in [128, 64, 2**5]", [32, 64, 128]),
        ('"""Doc.\n\n    @hint: n in pow2(3, 6)\n"""', [8, 16, 32, 64]),
        ("# @hint: n = 4", [4]),
    ],
)
def test_hints_are_read_as_people_write_them(text, values):
    (hint,) = read_hints(f"{text}\nnote = '# @hint: none'\ndef get_inputs():\n    n = 8\n", "p.py")
    assert (hint.name, list(hint.values)) == ("n", values)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n is large", "write it like"),
        ("k in [1, 2]", "sets `k`"),
        ("n in range(9, 2)", "no size at all"),
        ("n in range(0, 8)", "`0` is not a whole number from 1"),
        ("n in [9**9**9]", "not a whole number"),
        ("n in pow2(64, 128)", "takes exponents"),
        ("n in [__import__('os').getpid()]", "not a whole number"),
    ],
)
def test_a_bad_hint_is_refused_with_its_line(text, cause):
    with pytest.raises(InputError, match=f"p.py, line 2: bad hint.*{cause}"):
        read_hints(f"n = 8\n# @hint: {text}\n", "p.py")


def test_samples_hold_the_ends_and_change_with_the_seed():
    family = Family.of(hinted("x: return x", "", "n in range(16, 65536)", "m in range(8, 800, 8)"), "p.py")
    first, second = family.samples(1), family.samples(2)
    assert first[:4] == second[:4] == [{"n": n, "m": m} for m in (8, 800) for n in (16, 65536)]
    assert first != second and all(sizes["n"] % 2 and sizes["m"] % 16 == 8 for sizes in first[4:6])
    assert first[6]["n"].bit_count() == 1


@pytest.mark.parametrize(
    ("source", "variants"),
    [
        (LAYER_NORM, 1),
        (
            hinted(
                "x: a, b = x.chunk(2, -1); return torch.cat([a * b, x], -1).flatten(1).softmax(-1)",
                "torch.randn(3, m, n)",
                "n in pow2(3, 9)",
                "m in range(2, 40)",
            ),
            0,
        ),
        (hinted("x: return x.sum(-1) * n**-0.5", "torch.randn(5, n)", "n in [32, 50]", "m = 3"), 1),
        (
            listed(
                "x, w: return (x * w).amax(-1)",
                *(f"[torch.randn({b}, {n}), torch.randn({n})]" for b, n in ((1, 9), (4, 70), (3, 33))),
            ),
            1,
        ),
        (listed("x: return x.exp().sum(-1)", "[torch.randn(4, 9)]", "[torch.randn(2, 3, 5)]"), 1),
    ],
    ids=["in the constructor", "two hints", "a float", "listed", "listed ranks"],
)
def test_the_generator_makes_one_kernel_that_passes_at_the_other_sizes(runner, source, variants):
    found, kernel = generated(runner, source)
    job = VerifyJob(prepared=found.prepared, source=kernel, timing=False, other_batches=found.graph.other_batches())
    verdict = runner.verify(job)
    assert (verdict.failure, len(found.graph.variants)) == (None, variants)
    assert "right and in bounds at" in {gate.gate: gate.detail for gate in verdict.gates}["sizes"]


def test_a_kernel_serves_its_range_and_no_more(runner, tmp_path):
    module = run_module(generated(runner, LAYER_NORM)[1], "kernel.py", str(tmp_path))
    with torch.no_grad():
        torch.testing.assert_close(module.ModelNew(333)(x := torch.randn(2, 333)), module.Model(333)(x))
        with pytest.raises(RuntimeError, match="falling back is off"):
            module.ModelNew(701)(torch.randn(2, 701))


def test_a_kernel_for_the_files_own_size_is_rejected_at_another(runner):
    source = hinted("x: return x.clone()", "torch.randn(2, n)", "n in range(8, 512)")
    kernel = source.replace("class Model", "class ModelNew").replace(
        "x.clone()", "F.pad(x[:, :64], (0, max(x.shape[1] - 64, 0)))"
    )
    verdict = runner.verify(
        VerifyJob(prepared=runner.prepare(Problem(source=source, dsl="cpp")), source=kernel, timing=False)
    )
    assert (verdict.failure.gate, "at n = 512" in verdict.failure.detail) == ("sizes", True)


def test_a_range_that_cannot_be_served_says_why(runner):
    pairs = hinted("x: return x.view(2, -1, 2).sum(-1)", "torch.randn(2, n)", "n in range(8, 512)")
    with pytest.raises(InputError, match=r"(?s)the reference fails at n = 33.*give a range a step"):
        runner.inspect(Problem(source=pairs, dsl="cpp"))
    with pytest.raises(InputError, match="contradicts the hint"):
        runner.prepare(Problem(source=hinted("x: return x", "torch.ones(n)", "n = 4"), overrides={"n": "5"}))


@pytest.mark.parametrize(
    "source",
    [
        hinted("x: return x.softmax(-1)", "torch.randn(2, n)", "n in pow2(4, 7)"),
        listed("x: return x.softmax(-1)", *(f"[torch.randn(2, {n})]" for n in (16, 64, 128))),
    ],
    ids=["pow2", "listed"],
)
def test_a_size_between_those_that_were_checked_runs_the_reference(runner, tmp_path, source):
    model = run_module(generated(runner, source)[1], "kernel.py", str(tmp_path)).ModelNew()
    torch.testing.assert_close(model(x := torch.randn(2, 64)), x.softmax(-1))
    with pytest.raises(RuntimeError, match="falling back is off"):
        model(torch.randn(2, 48))
