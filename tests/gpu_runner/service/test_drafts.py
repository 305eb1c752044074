import copy

import pytest
import torch

from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Machine, Prepared, Problem
from agent_runtime.contracts.schedule import Schedule
from agent_runtime.errors import InputError
from gpu_runner.compiler import compile_graph, load_source
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.problem.source import embeddable
from gpu_runner.service.assembly import assemble
from gpu_runner.service.drafts import editable
from tests.support.generating import problem
from tests.support.training_kernels import steps_agree
from tests.support.triton_on_cpu import emulating

MACHINE = Machine(device="cpu", name="any", target="avx2", threads=2, toolchain={})
TEMPLATES = Schedule(products=True, flash=True)
sweep = pytest.mark.sweep


class Drafted:
    def __init__(self, source, schedule=TEMPLATES, dsl="cpp", **options):
        torch.manual_seed(0)
        names = vars(load_source(source))
        self.reference, self.inputs = names["Model"]().train(options.get("backward", False)), names["get_inputs"]()
        with torch.no_grad():
            graph = capture(self.reference, self.inputs, "cpu", [], names, backward=options.get("backward", False))
        self.graph = graph
        self.prepared = Prepared(problem=Problem(source=source, dsl=dsl, **options), machine=MACHINE)
        self.code = editable(self.prepared, self.graph, schedule)
        schedule = schedule.model_copy(update={"holds": self.prepared.problem.freeze})
        self.generated = compile_graph(self.graph, dsl, schedule, embeddable(source)).source

    def model(self, code=None):
        assembled = assemble(AssembleJob(prepared=self.prepared, graph=self.graph, code=code or self.code))
        assert assembled.fault is None
        model = load_source(assembled.source).ModelNew().train(self.reference.training)
        model.load_state_dict(self.reference.state_dict())
        return model

    @torch.no_grad()
    def agrees(self, model, *inputs):
        inputs = inputs or self.inputs
        torch.testing.assert_close(model(*copy.deepcopy(inputs)), self.reference(*inputs), atol=1e-4, rtol=1e-4)


def test_a_draft_is_short_serves_every_batch_and_can_be_edited():
    drafted = Drafted(problem("x: return torch.softmax(x * self.w, -1).sort()[0]", "torch.randn(6, 19)", WEIGHT))
    assert len(drafted.code) < len(drafted.generated) / 6
    assert not any(word in drafted.code for word in ("_fits", "INLINE", "subprocess", "class Model(", "get_inputs"))
    model = drafted.model()
    for batch in (6, 1, 9):
        drafted.agrees(model, torch.randn(batch, 19))
    with pytest.raises(RuntimeError, match="falling back is off"), torch.no_grad():
        model(torch.randn(6, 19).double())
    with pytest.raises(AssertionError, match="not close"):
        drafted.agrees(drafted.model(drafted.code.replace("= self.w", "= torch.ones(19)")))


WEIGHT = "self.w = nn.Parameter(torch.randn(19))"
LINEAR = "self.a = nn.Linear(19, 40)"
IMAGE = "torch.randn(2, 16, 9, 9)"
ATTENTION = "q, k, v: return F.scaled_dot_product_attention(q.sin(), k, v, is_causal=True)"
CONVOLUTIONS = "x: return self.b(self.a(x).relu()).tanh()"


@sweep
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("body", "inputs", "init"),
    [
        ("x: return F.gelu(self.a(x))", "torch.randn(6, 19)", LINEAR),
        (CONVOLUTIONS, IMAGE, "self.a, self.b = nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3, groups=32)"),
        (CONVOLUTIONS, IMAGE, "self.a, self.b = nn.Conv2d(16, 32, 1), nn.ConvTranspose2d(32, 16, 3, stride=2)"),
        ("x: return self.a(x).relu()", "torch.randn(2, 3, 5, 6, 20)", "self.a = nn.Conv3d(3, 4, 3)"),
        (ATTENTION, "*(torch.randn(2, 2, 33, 16) for _ in range(3))", "pass"),
        ("x, i: x.add_(1); return x[:, i] * 2", "torch.randn(6, 19), torch.tensor([3, 1, 4])", "pass"),
    ],
)
def test_drafts_call_the_templates_that_the_generator_does(body, inputs, init, freeze):
    drafted = Drafted(problem(body, inputs, init), freeze=freeze)
    drafted.agrees(drafted.model())


def test_the_guard_sends_each_variant_to_its_own_method():
    drafted = Drafted(problem("x: return x + 1 if x.shape[0] > 1 else x - 1", "torch.randn(6, 19)"))
    assert "def _forward_1(" in drafted.code
    model = drafted.model()
    for batch in (6, 1):
        drafted.agrees(model, torch.randn(batch, 19))


@sweep
def test_a_triton_draft_may_time_its_attention_against_the_library():
    source = problem(ATTENTION, "*(torch.randn(1, 2, 20, 16) for _ in range(3))")
    drafted = Drafted(source, Schedule(flash=True, sdpa="faster"), dsl="triton")
    assert "_faster(" in drafted.code
    with emulating():
        drafted.agrees(drafted.model())


def test_a_frozen_draft_notices_new_weights_and_can_be_refreshed():
    drafted = Drafted(problem("x: return x * self.w.softmax(0)", "torch.randn(6, 19)", WEIGHT), freeze=True)
    assert "_freeze(" in drafted.code and "def _freeze" not in drafted.code
    drafted.agrees(model := drafted.model())
    torch.nn.init.normal_(drafted.reference.w)
    model.load_state_dict(drafted.reference.state_dict())
    model.refresh()
    drafted.agrees(model)


@pytest.mark.parametrize(
    ("body", "inputs", "init"),
    [
        ("x: return (x * self.w).tanh()", "torch.randn(6, 19)", WEIGHT),
        pytest.param(
            "x, y: return F.cross_entropy(self.a(x), y)",
            "torch.randn(64, 19), torch.arange(64)",
            "self.a = nn.Linear(19, 4096)",
            marks=sweep,
        ),
        pytest.param(ATTENTION, "*(torch.randn(2, 2, 33, 16) for _ in range(3))", "pass", marks=sweep),
        pytest.param(
            "x: return F.max_pool2d(self.a(x), 2)", IMAGE, "self.a = nn.Conv2d(16, 32, 3, padding=1)", marks=sweep
        ),
        pytest.param("x: return F.avg_pool2d(x, 2)", "torch.randn(2, 3, 32, 32)", "pass", marks=sweep),
    ],
)
def test_a_draft_trains(body, inputs, init):
    drafted = Drafted(problem(body, inputs, init), backward=True)
    assert "def backward" in drafted.code and "def _laid_out" not in drafted.code
    steps_agree(drafted.model(), drafted.reference, *drafted.inputs)


@pytest.mark.parametrize("taken", ["", "\n_index_type = _maximum = None\n"])
def test_a_triton_draft_gets_its_helpers_even_if_the_problem_has_taken_their_names(taken):
    drafted = Drafted(problem("x: return (x * self.w).amax(-1)", "torch.randn(6, 19)", WEIGHT) + taken, dsl="triton")
    assert "_index_type(" in drafted.code and ("def _index_type" in drafted.code) == bool(taken)
    with emulating():
        drafted.agrees(drafted.model())


def test_there_is_no_draft_where_the_generator_has_no_kernel():
    drafted = Drafted(problem("x: return x + 1", "torch.randn(3)"))
    with pytest.raises(InputError, match="could not be exported"):
        editable(drafted.prepared, drafted.graph.model_copy(update={"nodes": (), "outputs": ()}), Schedule())
    in_cuda = drafted.prepared.model_copy(
        update={"problem": drafted.prepared.problem.model_copy(update={"dsl": "cuda"})}
    )
    with pytest.raises(InputError, match="must be in cuda"):
        editable(in_cuda, drafted.graph, Schedule())
