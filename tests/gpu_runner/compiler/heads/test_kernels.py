"""The kernels for `linear_cross_entropy`, against the operator's definition and inside whole programs."""

import ctypes
import struct

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler import compile_graph, load_source
from gpu_runner.compiler.backends.base import RUNTIME
from gpu_runner.compiler.backends.cpp import helpers_for
from gpu_runner.compiler.backends.cpp.templates.heads import CppHead
from gpu_runner.compiler.backends.triton.templates.heads import DEFINITIONS
from gpu_runner.compiler.frontend.training.heads.operator import linear_cross_entropy
from gpu_runner.compiler.ir.heads import MATRICES, RESULTS, VECTORS, LinearCrossEntropy
from gpu_runner.compiler.ir.index import of
from gpu_runner.compiler.passes.templates.heads import scratch_floats
from gpu_runner.compiler.runtime.build import _build
from gpu_runner.live import drop_in
from tests.support.sweeps import sampled
from tests.support.training import gradients_agree, left_in_training
from tests.support.training_kernels import compiled_for_training, steps_agree
from tests.support.triton_on_cpu import compiling, emulating

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ENTRY = """
extern "C" void run(const Head::Problem* given, int threads) {
#pragma omp parallel num_threads(threads)
    Head::cross_entropy(*given);
}
"""
EVERYTHING = " ".join(RESULTS)
CASES = {
    "plain": ("picked d_hidden d_weight", "wanted on_label", {}),
    "no gradients": ("picked spread", "wanted bias class_weights", {"scale": 0.5}),
    "smoothed": (EVERYTHING, "wanted bias class_weights on_label on_all", {"scale": 0.25, "cap": 3.0}),
    "frozen": ("picked spread d_hidden", "on_label on_all", {}),
    "stored raw": ("d_hidden d_weight d_bias", "bias logits upstream on_label", {"scale": 0.5, "cap": 2.0}),
    "stored final": (
        "d_hidden d_bias",
        "logits upstream on_label on_all",
        {"scale": 0.5, "cap": 9.0, "is_final": True},
    ),
}


def operands(name, rows, width, classes, dtype=torch.float32):
    torch.manual_seed(rows)
    results, present, settings = CASES[name]
    hidden, weight = torch.randn(rows, width).to(dtype), (torch.randn(classes, width) / width**0.5).to(dtype)
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < 0.1, -1)
    wanted = (torch.rand(rows) < 0.7) & (labels >= 0)
    optional = {
        "wanted": wanted,
        "bias": torch.randn(classes, 2)[:, 0],
        "class_weights": torch.rand(classes),
        "on_label": torch.randn(rows) * wanted,
        "on_all": torch.randn(rows) * wanted / classes,
        "logits": hidden @ weight.T,
        "upstream": (torch.randn(rows, classes) * (torch.rand(rows, 1) < 0.2) / classes).to(dtype),
    }
    given = {"hidden": hidden, "weight": weight, "labels": labels, "results": results}
    return given | {"scale": 1.0, "cap": 0.0, "is_final": False} | settings | {k: optional[k] for k in present.split()}


def check(run, given, tolerance=1e-5):
    """The results start as NaN, which shows any element that is not written."""
    right = dict(zip(given["results"].split(), linear_cross_entropy(**given), strict=True))
    found = {name: torch.full_like(value, torch.nan) for name, value in right.items()}
    run(given, found)
    for name, value in right.items():
        kept = given.get("wanted", given["labels"] >= 0) if name in ("picked", "spread") else ...
        largest = float(value.float().nan_to_num(0, 0, 0).abs().max())
        limits = {"rtol": 0, "atol": (tolerance if given["hidden"].itemsize == 4 else 0.02) * largest}
        torch.testing.assert_close(found[name][kept], value[kept], equal_nan=True, **limits, msg=name.__add__)
    return found


@pytest.fixture(scope="module")
def on_threads():
    """Calls the runtime directly, so that one build serves every case."""
    code = "\n".join([*((RUNTIME / name).read_text() for name in CppHead.headers), ENTRY])
    library = _build(f"{helpers_for(code)}\n{code}")

    def call(given, found, threads, chunk):
        sizes, fields = (*given["hidden"].shape, len(given["weight"])), []
        for x in map(given.get, MATRICES):
            fields += [0] * 5 if x is None else [x.data_ptr(), DTYPES.index(x.dtype), 0, *x.stride()]
        for x in map(given.get, VECTORS):
            fields += [0, 0] if x is None else [x.data_ptr(), *x.stride()]
        floats = scratch_floats(tuple(map(of, sizes)), chunk).example
        scratch = torch.full([floats + 64], torch.nan)
        fields += [*(found[name].data_ptr() if name in found else 0 for name in RESULTS), scratch.data_ptr()]
        settings = given["scale"], given["cap"], given["is_final"]
        library.run(ctypes.c_char_p(struct.pack(f"4q2f?{len(fields)}q", *sizes, chunk, *settings, *fields)), threads)
        assert scratch[floats:].isnan().all()

    return lambda threads, chunk=32: lambda given, found: call(given, found, threads, chunk)


@pytest.mark.parametrize("name", CASES)
def test_the_cpp_kernel_is_right_at_any_size_and_thread_count(on_threads, name):
    for turn, sizes in enumerate([(1, 1, 1), (75, 19, 301), (300, 97, 50), (40, 270, 1000), (150, 32, 400)]):
        for dtype in DTYPES:
            given = operands(name, *sizes, dtype)
            given |= {key: given[key].T.contiguous().T for key in MATRICES if key in given and turn == 4}
            check(on_threads(1 + (turn + DTYPES.index(dtype)) % 3, 128 if turn == 2 else 32), given)


def spoilt(name):
    """Yields operands in which a row that could be skipped is not finite, or no row counts."""
    given = operands(name, 40, 8, 100)
    row = int(((given["on_label"] == 0) & (given["labels"] >= 0)).nonzero()[0])
    yield given | {key: torch.zeros_like(given[key]) for key in ("wanted", "on_label", "on_all") if key in given}
    for key, place, value in (("hidden", row, torch.nan), ("weight", 5, torch.nan), ("bias", slice(60), -torch.inf)):
        if key in given:
            changed = given[key].clone()
            changed[place] = value
            yield given | {key: changed}
    yield given | {"hidden": given["hidden"] * 100}


@pytest.mark.parametrize("name", ["plain", "smoothed"])
def test_the_cpp_kernel_skips_a_row_only_if_that_changes_nothing(on_threads, name):
    for given in spoilt(name):
        check(on_threads(2), given, tolerance=1e-4)


def test_the_cpp_kernel_repeats_its_bits(on_threads):
    first, second = (check(on_threads(3), operands("smoothed", 200, 24, 700)) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in RESULTS)


def in_triton(given, found):
    imports = "import torch, triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    load_source(imports + DEFINITIONS).NAME(
        **{k: v for k, v in given.items() if k not in ("results", "wanted")}, **found
    )


@pytest.mark.parametrize("name", sampled(list(CASES), 1))
def test_the_triton_kernel_is_right(name):
    with emulating():
        check(in_triton, operands(name, 131, 8, 40, torch.bfloat16 if name == "smoothed" else torch.float32))
        check(in_triton, operands(name, 3, 8, 2100))


@pytest.mark.sweep
def test_the_triton_kernel_gives_special_values_and_compiles():
    with emulating():
        for given in spoilt("smoothed"):
            check(in_triton, given, tolerance=1e-4)
    with compiling() as (_, kernels):
        for name in ("smoothed", "stored final"):
            given = operands(name, 5, 8, 64, torch.bfloat16)
            in_triton(given, dict(zip(given["results"].split(), linear_cross_entropy(**given), strict=True)))
    assert len(kernels) >= 4


class Head(nn.Module):
    def __init__(self, returns_logits=False):
        super().__init__()
        self.linear, self.returns_logits = nn.Linear(20, 700), returns_logits

    def forward(self, hidden, labels):
        logits = self.linear(hidden)
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return (loss, logits) if self.returns_logits else loss


def batch_of(size):
    torch.manual_seed(size)
    return torch.randn(size, 31, 20), torch.randint(700, (size, 31)).masked_fill(torch.rand(size, 31) < 0.3, -100)


def test_a_kernel_forms_the_gradients_in_its_forward_pass_for_any_batch():
    args, model = batch_of(4), Head()
    compiled = compiled_for_training(model, *args)
    # PyTorch has no such operator, so even the most cautious schedule must use the template.
    for program in (compiled.program, compile_graph(compiled.program.graph, "cpp", Schedule(flash=False)).program):
        assert [type(nest.template) for nest in program.nests if nest.template] == [LinearCrossEntropy]
    assert not compiled.partition.delegated and not any(nest.template for nest in compiled.backwards[0].nests)
    ours = drop_in(compiled.source, model)
    for size in (4, 9):
        steps_agree(ours, model, *batch_of(size))
    for label in (700, -1):
        with pytest.raises(IndexError, match="out of bounds"):
            ours(args[0].requires_grad_(), args[1].index_fill(1, torch.tensor(5), label))


@pytest.mark.sweep
@pytest.mark.parametrize("returns_logits", [False, True])
def test_the_back_end_trains_a_head(returns_logits):
    args = batch_of(4)
    assert not left_in_training(gradients_agree(Head(returns_logits), args))
    with emulating():
        assert left_in_training(gradients_agree(Head(returns_logits), args, triton=True)) <= {"addmm"}
