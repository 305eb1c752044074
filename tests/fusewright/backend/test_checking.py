"""The check of a graph's first calls catches a wrong kernel, and raises no false alarm."""

import pytest
import torch
import torch.nn.functional as F

from agent_runtime.contracts.graph import Graph
from fusewright.backend.agreement import Agreement, Call, Generators
from fusewright.backend.records import records_of
from gpu_runner.compiler.lowering.ops import LOWERINGS, activations, elementwise
from tests.support.backend import agree, built, compiled, randn
from tests.support.sweeps import swept


@pytest.fixture
def wrong_sigmoid(monkeypatch):
    def plant(error):
        monkeypatch.setitem(
            LOWERINGS,
            "sigmoid",
            lambda call: elementwise.mapped(call, lambda x: activations.sigmoid(x) + error, "self"),
        )

    monkeypatch.delenv("FUSEWRIGHT_STRICT")
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield plant


def test_a_wrong_kernel_is_named_and_its_updates_are_undone(wrong_sigmoid):
    def forward(x, total):
        y = torch.special.i0e(x + 1)
        total.add_(y.sigmoid())
        return y

    wrong_sigmoid(1e-3)
    line = forward.__code__.co_firstlineno + 2
    with pytest.warns(RuntimeWarning, match=rf"first wrong kernel is nest_\w+, from test_checking.py:{line}") as caught:
        ours = agree(forward, *[(randn(4, 16), randn(4, 16))] * 3)
    assert len(caught) == 1 and records_of(ours)[0].fallbacks == 3


def test_a_wrong_kernel_is_caught_beside_random_numbers(wrong_sigmoid):
    wrong_sigmoid(1e-3)
    with pytest.warns(RuntimeWarning, match="disagrees with eager"):
        agree(lambda x: F.dropout(x.sigmoid()), *[randn(4, 16)] * 2)


def test_a_fault_that_only_some_sizes_show_is_caught(wrong_sigmoid, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "flip", LOWERINGS["clone"])
    with pytest.warns(RuntimeWarning, match="disagrees with eager"):
        agree(lambda x: x.flip(0) + 1, torch.ones(4), torch.ones(4), torch.ones(4), randn(5), dynamic=True)


def _deep(x, weights, dropout=0.0, cast=lambda x: x):
    """`cast` gives the dtype in which each layer is computed, so another one rounds differently and as well."""
    for weight in weights:
        wide = cast(x)
        x = F.layer_norm(wide + F.dropout(F.gelu(wide @ cast(weight)), dropout), (64,)).to(x.dtype)
    return (x,)


NO_KERNELS = Graph(device="cpu", symbols=(), inputs=(), nodes=(), outputs=(), returns="[]", parameters=())


def _judged(dtype, dropout, mode, error):
    module = torch.fx.symbolic_trace(lambda x, weights: _deep(x, [weights[k] for k in range(48)], dropout))
    args = randn(32, 64, dtype=dtype), randn(48, 64, 64, dtype=dtype) / 2
    torch.manual_seed(0)
    with mode():
        agreement = Agreement(module, call := Call(args, (), Generators(args)), NO_KERNELS)
        call.generators.restore()
        (found,) = _deep(*args, dropout, _WIDER[dtype])
        after = torch.get_rng_state()
        verdict = agreement.compare(call.results([found * (1 + error)], args))
    assert torch.equal(torch.get_rng_state(), after)
    return verdict


_WIDER = {torch.float32: torch.Tensor.double, torch.bfloat16: torch.Tensor.float}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_rounding_that_grows_through_many_layers_is_no_fault(dropout, mode):
    assert not _judged(torch.float32, dropout, mode, 0).mismatch
    assert _judged(torch.float32, dropout, mode, 0.2).mismatch


class _Layers(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.weights = torch.nn.Parameter(randn(depth, 3, 64, 64) / 8)

    def forward(self, x):
        for query, key, out in self.weights:
            y = F.rms_norm(x, (64,))
            x = x + F.silu(F.scaled_dot_product_attention(y @ query, y @ key, y, is_causal=True) @ out)
        return x, x.argmax(-1)


class _Routed(_Layers):
    """Rounding decides between experts whose scores all but tie, and then a token's whole row differs."""

    def forward(self, x):
        for router, first, second in self.weights:
            y = F.rms_norm(x, (64,))
            takes_first = (y @ router[:, :2]).argmax(-1, keepdim=True) == 0
            x = x + F.silu(torch.where(takes_first, y @ first, y @ second))
        return x, x.argmax(-1)


@pytest.mark.parametrize("kind", swept(_Layers, _Routed))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_deep_model_passes_its_checks(kind, dtype):
    ours = compiled(kind(8).to(dtype))
    with torch.no_grad():
        for scale in (1, 2):
            ours(randn(4, 1, 100, 64, dtype=dtype) * scale)
    assert built(ours)[-1].checks == 2


def _choices(x, weights):
    scores = F.silu(x @ weights[0]) @ weights[1]
    return torch.where(scores[:, :1] > scores[:, 1:2], x, -x) * 3, scores.argmax(-1)


@pytest.mark.parametrize("spoiled", [None, 0, 1])
def test_ties_that_round_the_other_way_are_no_fault_but_many_wrong_rows_are(spoiled):
    args = randn(4000, 64, dtype=torch.bfloat16), randn(2, 64, 64, dtype=torch.bfloat16) / 8
    agreement = Agreement(torch.fx.symbolic_trace(_choices), call := Call(args, (), Generators(args)), NO_KERNELS)
    x, weights = (arg.float() for arg in args)
    scores = (F.silu((x @ weights[0]).bfloat16().float()) @ weights[1]).bfloat16()  # One rounding fewer than eager.
    found = [torch.where(scores[:, :1] > scores[:, 1:2], args[0], -args[0]) * 3, scores.argmax(-1)]
    if spoiled is not None:
        found[spoiled][-40:] += 1
    assert bool(agreement.compare(call.results(found, args)).mismatch) == (spoiled is not None)


def test_a_check_does_not_rewind_what_another_thread_draws(monkeypatch):
    drawn, usual = [], Agreement.__init__

    def interrupted(*args):
        drawn.append(torch.rand(1).item())
        usual(*args)

    monkeypatch.setattr(Agreement, "__init__", interrupted)
    ours = compiled(lambda x: x.softmax(-1) + 1)
    torch.manual_seed(0)
    ours(randn(3, 5))
    assert torch.rand(1).item() != drawn[0]
