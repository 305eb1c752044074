"""A right backward pass passes on every input set, at kinks and under cancellation too, and a wrong one does not."""

import pytest
import torch

from agent_runtime.contracts.problem import Problem
from gpu_runner.problem.backward.step import TrainingStep
from gpu_runner.problem.cases import EVERY_SET, copied_all
from gpu_runner.problem.results import outputs_of
from gpu_runner.verify.gates.special import ruined_gradients
from gpu_runner.verify.reference.reference import Reference
from tests.gpu_runner.verify.gradient_cases import PAIRS, blurred, relu
from tests.support.generating import mismatch_of, problem
from tests.support.sweeps import sampled, swept

QUICK = ("layer norm", "softmax", "attention", "clamp", "convolution and batch norm")


@pytest.fixture(autouse=True)
def as_in_a_child():
    with torch.no_grad(), torch.random.fork_rng():
        yield


def loaded(source, folder):
    reference = Reference("cpu", str(folder))
    reference.load(Problem(source=source, backward=True).model_dump_json())
    return reference


def mismatch(reference, function, case, stress=False):
    model = reference.loaded.model()
    model.load_state_dict(case["state"])
    step = TrainingStep(model, lambda *inputs: function(model, *inputs))
    return mismatch_of(reference, case, outputs_of(step(*copied_all(case["inputs"]))), stress)


@pytest.mark.parametrize("name", [*QUICK, *swept(*(name for name in PAIRS if name not in QUICK))])
def test_right_gradients_pass_on_every_set_and_wrong_ones_fail_on_some(name, tmp_path):
    reference, (_, right, wrong) = loaded(PAIRS[name].problem, tmp_path), PAIRS[name]
    for seed, (label, input_set) in enumerate(EVERY_SET.items()):
        case = reference.case(label, seed, {})
        assert [mismatch(reference, function, case, input_set.stress) for function in right] == [None] * len(right)
        wrong = [function for function in wrong if not mismatch(reference, function, case, input_set.stress)]
    assert not wrong
    for placing in reference.special_placings(0):
        ruined_gradients(case := reference.special_case(placing, 0), placing)
        assert [mismatch(reference, function, case, stress=True) for function in right] == [None] * len(right)


@pytest.mark.parametrize("name", ["amax", *swept("ReLU and max-pool")])
def test_tied_elements_may_share_a_gradient_in_any_way_but_may_not_each_take_it(name, tmp_path):
    reference, (_, right, [wrong]) = loaded(PAIRS[name].problem, tmp_path), PAIRS[name]
    case = reference.case("constant", 0, {})
    assert mismatch(reference, right[0], case, stress=True) is None
    assert "the gradient of" in mismatch(reference, wrong, case, stress=True)


def test_a_relu_that_rounding_flips_passes_with_its_effect_on_the_weights_gradient(tmp_path):
    source = problem(
        "x: return self.b(self.a(x).relu())",
        "torch.randn(200, 16)",
        "self.a, self.b = nn.Linear(16, 64, bias=False), nn.Linear(64, 16)",
    )
    reference = loaded(source, tmp_path)
    case = reference.case("normal", 0, {})
    (x, _), weight = case["inputs"], case["state"]["a.weight"]
    x[:20] -= (x[:20] @ weight[:1].T) * weight[:1] / weight[0].square().sum()  # These now lie on a unit's kink.
    case = reference._case(case["inputs"], case["state"])

    def masked_by(mask):
        return lambda model, x: model.b(relu(mask)(model.a(x)))

    flipping = masked_by(lambda z: blurred(z) > 0)
    assert mismatch(reference, flipping, case | {"chooses": False})
    assert mismatch(reference, flipping, case) is None
    assert "whichever side of each kink" in mismatch(reference, masked_by(lambda z: z > 2e-3), case)


KINKED = [
    *("F.leaky_relu(x)", "F.prelu(x, x.new_full([1], 0.25))", "F.selu(x)", "x.abs()", "F.threshold(x, 1, 1)"),
    *("F.hardsigmoid(x)", "F.hardswish(x * 1, inplace=True)", "F.hardtanh(x)", "F.softshrink(x, 1)"),
    *("x.clamp(min=x[0])", "torch.minimum(x[..., :1], x[..., :1, :])", "x.max()", "x.amin((0, 2))", "x.min(1)[0]"),
    *("x.cummax(-1)[0]", "F.max_pool1d(x, 2)", "F.adaptive_max_pool2d(x, 2)", "F.max_pool3d(x[None], 2)"),
    *("x.norm(1, -1)", "x.norm(torch.inf, -1)", "F.margin_ranking_loss(x[0], x[1], torch.ones(6, 16))"),
]


@pytest.mark.parametrize("expression", sampled(KINKED, 4))
def test_at_a_kink_the_slope_of_a_nearby_point_passes(expression, tmp_path):
    reference = loaded(problem(f"x: return {expression}", "torch.randn(4, 6, 16)"), tmp_path)
    (x, request), state = (case := reference.case("whole numbers", 0, {}))["inputs"], case["state"]
    case = reference._case([x.clamp(-3, 3), request], state)

    def nearby(model, x):
        moved = model(x + 1e-5 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1)))
        return model(x.detach()) + (moved - moved.detach())

    assert mismatch(reference, nearby, case | {"chooses": False}, stress=True)
    assert mismatch(reference, nearby, case, stress=True) is None
