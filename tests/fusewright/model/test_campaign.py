"""Choosing layers, judging swaps, and the two front doors."""

import json
import threading

import pytest
import torch
from torch import nn

import fusewright
from agent_runtime.errors import NoKernelError
from fusewright import InputError, ModelReceipt
from fusewright.model import folder
from fusewright.model.calls import profile
from fusewright.model.layers.parts import part_for
from fusewright.model.outputs import WrongOutputError
from fusewright.model.workload import Workload
from gpu_runner.measure.contention import OTHER_JOBS
from tests.support.paths import ROOT
from tests.support.timings import disturb, script_timing, timing
from tests.support.whole_models import Gate, dawdle, hurry, optimized, planned, quick, tiny, tokens

MODEL_FILE = f"""import sys
sys.path.append({str(ROOT)!r})
from tests.support.whole_models import tiny as get_model, tokens
print("loading")
def get_inputs():
    return {{"tokens": tokens()}}
"""


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    hurry(monkeypatch)


class Lambda(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def part_of(layer, *args):
    workload = Workload.of(layer.eval(), args, None)
    return part_for(next(iter(profile(layer, workload).outermost)))


def test_layers_are_grouped_by_graph_and_shapes_in_order_of_gain():
    model = tiny(depth=5)
    model.blocks[1].gate.scale = model.blocks[3].gate.scale = 0.25
    _, plan = planned(model, tokens())
    assert sorted((group.sites, group.calls) for group in plan.groups) == [
        (("blocks.0.gate", "blocks.2.gate", "blocks.4.gate"), 3),
        (("blocks.1.gate", "blocks.3.gate"), 2),
    ]
    assert plan.groups[0].gain_ms >= plan.groups[1].gain_ms
    assert plan.attainable_speedup == pytest.approx(1 / (1 - sum(g.gain_ms for g in plan.groups) / plan.time_ms))
    assert ("Block", "it takes a Memory") in [(left.layer, left.reason) for left in plan.left]


def test_one_group_serves_every_length_of_a_generation_and_a_single_token_gets_its_own():
    _, plan = planned(tiny(), tokens(1, 1), lambda model, given: model.generate(given, 4))
    assert sorted((group.calls, group.serves) for group in plan.groups) == [
        (3, "batch from 1"),
        (9, "batch from 1, length from 2 to 512"),
    ]


x = torch.randn(2, 6, 8)
REFUSED = {
    "writes to its input": lambda _, x: x.mul_(2) + 1,
    "returns what it was given": lambda _, x: x.view(2, -1),
    "draws random numbers": lambda _, x: x + torch.rand_like(x),
    "forward changes self": lambda self, x: (setattr(self, "last", x), x * 2)[1],
    "Dynamo cannot trace forward": lambda _, x: x * 2 if x.sum() > 0 else x * 3,
    "depends on the values": lambda _, x: x[x > 0] * 2,
    "not a plain attribute": lambda _, y: y * x,
    "returns a int": lambda _, x: (x * 2, x.shape[1]),
    "does not give what its own code gives": lambda _, x: x * (2 if torch.compiler.is_exporting() else 3),
    "one kernel takes up to 60": lambda _, x: sum(x * k for k in range(40)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_layer_that_a_kernel_cannot_replace_is_refused_with_the_cause(cause):
    with pytest.raises(NoKernelError, match=cause):
        part_of(Lambda(REFUSED[cause]), x)


SIZED = {
    "a branch on the length": lambda _, x: x * 2 if x.shape[1] < 10 else x * 3,
    "a branch on its parity": lambda _, x: x * 2 if x.shape[1] % 2 else x * 3,
    "a branch on the batch": lambda _, x: x * 2 if len(x) > 1 else x * 3,
    "a squeeze": lambda _, x: x.squeeze().sum(0),
    "a size as a number": lambda _, x: x / x.shape[1] + torch.arange(x.shape[1])[:, None],
    "a literal and two results": lambda _, x: {"a": x.transpose(1, 2) * torch.tensor(2.0), "b": [x.sum(), None]},
}


@pytest.mark.parametrize("function", SIZED.values(), ids=SIZED)
@torch.no_grad()
def test_every_size_that_a_binding_takes_gives_the_layers_own_result(function):
    part, taken = part_of(layer := Lambda(function), x), 0
    for given in (torch.randn(batch, length, 8) for batch in (1, 2, 3) for length in (1, 2, 6, 7, 12)):
        if tensors := part.bound.takes(layer, (given,), {}):
            taken += 1
            torch.testing.assert_close(
                part.bound.gives(part.run(tensors)), layer(given), check_stride=len(given) == 2 < given.shape[1]
            )
    assert taken >= 2


@torch.no_grad()
def test_channels_last_is_kept_and_the_weights_stay_out_of_the_problem():
    layer = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    image = torch.randn(1, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    part = part_of(layer.to(memory_format=torch.channels_last), image)
    result = part.bound.gives(part.run(part.bound.takes(layer, (image,), {})))
    torch.testing.assert_close(result, layer(image), check_stride=True)
    assert (part.free, len(part.source) < 2500) == (("batch",), True)


def test_the_returned_model_is_a_shallow_copy_that_generates_the_same_tokens(tmp_path):
    model = tiny()
    model.lock = threading.Lock()
    faster, receipt = optimized(model, tokens(), tmp_path)
    with torch.no_grad():
        assert torch.equal(faster.generate(tokens(), 2), model.generate(tokens(), 2))
    assert (fusewright.kernel_counts(model), faster.embed.weight is model.embed.weight) == ({}, True)
    assert [(swap.decision, swap.hits, swap.fallbacks) for swap in receipt.swaps] == [("kept", 3, 0)]
    assert (receipt.outputs.values, receipt.speedup > 1) == (2 * 6 * 50, True)
    assert ModelReceipt.model_validate_json((tmp_path / "receipt.json").read_text()) == receipt
    assert planned(faster, tokens())[1].groups[0].sites == receipt.plan.groups[0].sites


def after_kernel(line):
    return lambda kernel: (
        f"""{kernel}
_forward = ModelNew.forward
def _changed(self, *args):
    out = _forward(self, *args)
    {line}
    return out
ModelNew.forward = _changed
"""
    )


@pytest.mark.parametrize(
    ("line", "decision", "reason"),
    [
        ("__import__('sys').modules['tests.support.whole_models'].dawdle(0.012)", "no faster", "in the model"),
        ("out[0].mul_(1.0005)", "wrong", "the output['logits']"),
        ("out[0].mul_(2)", "wrong", "disagrees with the layer's own code"),
        ("raise OSError('no device')", "wrong", "no device"),
        ("out = None", "no kernel", "served none"),
    ],
)
def test_a_kernel_that_is_slow_or_wrong_in_the_model_is_dropped(tmp_path, line, decision, reason):
    campaign, plan = planned(tiny(), tokens())
    campaign.survey.least_gain_ms = plan.time_ms  # So that no part of the layer is tried next.
    with campaign.scratch():
        campaign.pursue(quick(after_kernel(line)), 1)
        model, receipt = campaign.conclude(plan, tmp_path, against_compile=False)
    assert (receipt.swaps[0].decision, reason in receipt.swaps[0].reason) == (decision, True), receipt.swaps[0].reason
    assert (receipt.outcome, receipt.speedup, fusewright.kernel_counts(model)) == ("unchanged", 1, {})


def test_on_a_busy_machine_a_right_kernel_is_kept_and_no_speed_up_is_claimed(tmp_path, monkeypatch):
    disturb(monkeypatch, OTHER_JOBS)
    model, receipt = optimized(tiny(), tokens(), tmp_path)
    (swap,) = receipt.swaps
    assert (receipt.outcome, receipt.speedup, len(fusewright.kernel_counts(model))) == ("inconclusive", 1, 3)
    assert (swap.decision, swap.in_model, swap.end_to_end, OTHER_JOBS in swap.reason) == ("kept", None, None, True)
    assert "no speed-up is claimed" in receipt.summary and receipt.plan.contention == OTHER_JOBS


def test_the_summary_says_which_swaps_were_not_tried_and_why(tmp_path):
    model = tiny()
    model.blocks[1].gate.scale, model.blocks[2].gate.scale = 0.25, 0.125
    slow = quick(after_kernel("__import__('sys').modules['tests.support.whole_models'].dawdle(0.012)"))
    _, receipt = optimized(model, tokens(), tmp_path, slow, max_kernels=1)
    assert "Of 3 swaps considered, 1 was timed with no gain; 2 were not tried, because the limit" in receipt.summary


def test_a_layer_that_gets_no_kernel_is_tried_at_one_length_and_then_in_parts(tmp_path):
    def make(problems):
        asked.extend((name, "@hint" in source) for name, source in problems)
        return [quick()([p])[0] if p[0].startswith("gate") else NoKernelError("too hard") for p in problems]

    def outer(self, x):
        return self.gate(x, shift=x.mean(1, keepdim=True))[0].flip(0)

    asked, model = [], Lambda(outer, gate=tiny().blocks[0].gate).eval()
    _, receipt = optimized(model, torch.randn(2, 6, 32), tmp_path, make)
    assert asked == [("lambda_1", True), ("lambda_2", False), ("gate_1", True)]
    assert [swap.decision for swap in receipt.swaps] == ["no kernel", "no kernel", "kept"]


def test_a_changed_token_is_a_wrong_output_even_if_the_run_returns_only_text():
    def run(model, given):
        return " ".join(map(str, model.generate(given, 2)[0].tolist()))

    campaign, _ = planned(tiny(), tokens(), run, min_gain=0.99)
    other = tiny()
    assert campaign.reference.check(other).exact == 1
    other.generate = lambda given, count: type(other).generate(other, given, count).flip(1)
    with pytest.raises(WrongOutputError, match="the output is not the same"):
        campaign.reference.check(other)
    with torch.no_grad():
        (other := tiny()).embed.weight.mul_(1.001)
    with pytest.raises(WrongOutputError, match="the first forward pass"):
        campaign.reference.check(other)


def test_an_export_replaces_an_earlier_one_but_nothing_of_the_users(tmp_path):
    optimized(tiny(), tokens(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    kernel = tmp_path / "gate_1/kernel.py"
    kernel.write_text((text := kernel.read_text()) + "# mine\n")
    with pytest.raises(InputError, match=r"kernel\.py has been edited"):
        optimized(nn.Identity(), x, tmp_path)
    kernel.write_text(text)
    assert optimized(nn.Identity(), x, tmp_path)[1].summary == "No layer of Identity is worth a kernel."
    assert {p.name for p in tmp_path.iterdir()} == {
        "__init__.py",
        "swaps.py",
        "bindings.py",
        "receipt.json",
        "notes.txt",
        "earlier",
    }
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert (earlier / "gate_1/kernel.py").read_text() == text
    assert earlier.name in json.loads((tmp_path / "receipt.json").read_text())["notes"][-1]
    assert len(fusewright.kernel_counts(folder.load(earlier).apply(tiny()))) == 3
    (tmp_path / "receipt.json").write_text("{}")
    with pytest.raises(InputError, match="is not from an earlier export"):
        optimized(nn.Identity(), x, tmp_path)


def test_a_model_that_training_would_change_is_refused_and_left_as_it_was():
    model = nn.BatchNorm1d(6)
    with pytest.raises(InputError, match=r"changes its buffer running_mean.*model\.eval\(\)"):
        planned(model, x)
    assert (int(model.num_batches_tracked), float(model.running_mean.abs().sum())) == (0, 0)


@pytest.mark.parametrize(
    ("model", "inputs", "run", "cause"),
    [
        (dawdle, x, None, "expected a torch.nn.Module"),
        (nn.ReLU(), "text", None, "example_inputs must be"),
        (nn.Linear(3, 3), x, None, "fails on its example inputs: RuntimeError"),
        (nn.Linear(8, 3, device="meta"), x, None, "on the CPU or on one GPU"),
        (nn.ReLU(), x, lambda model, x: x + 1, "never called the model"),
        (Lambda(lambda *_: None), x, None, "nothing to check"),
        (Lambda(lambda _, x, n=iter(range(99)): x + next(n)), x, None, "two runs of the model"),  # noqa: B008
    ],
)
def test_bad_input_names_its_cause(model, inputs, run, cause):
    with pytest.raises(InputError, match=cause):
        planned(model, inputs, run)


def test_the_command_plans_without_writing_and_keeps_the_models_prints_out_of_its_json(cli, tmp_path):
    (tmp_path / "tiny.py").write_bytes(b"\xef\xbb\xbf" + MODEL_FILE.replace("\n", "\r\n").encode())
    done = cli("optimize-model", "tiny.py", "--plan", "--min-gain", "10%", "--json")
    assert ([group["name"] for group in done.json["groups"]], "loading" in done.err) == (["gate_1"], True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("def get_inputs(): pass", [], "must define get_model()"),
        ("def get_model(): pass", [], "must define get_inputs()"),
        ("def get_inputs(): pass\ndef get_model():\n    import absent", [], "m.py, line 3: ModuleNotFoundError"),
        ("def (", [], "syntax error"),
        ("", ["--min-gain", "3"], "from 0 to below 1"),
        ("", ["--out", "m.py"], "is not a folder"),
    ],
)
def test_a_bad_file_or_option_is_refused(cli, tmp_path, text, words, cause):
    (tmp_path / "m.py").write_text(text)
    done = cli("optimize-model", "m.py", *words)
    assert (done.code, cause in done.err) == (2, True), done.err


@pytest.mark.stack
def test_the_command_states_the_gain_first_and_ends_with_a_verified_faster_model(cli, runner, tmp_path, monkeypatch):
    script_timing(runner, monkeypatch, lambda _: timing(3))
    monkeypatch.setenv("FUSEWRIGHT_STRICT", "1")
    (tmp_path / "tiny.py").write_text(MODEL_FILE)
    done = cli("optimize-model", "tiny.py", "--min-gain", "0.1")
    assert done.code == 0 and done.err.index("at best") < done.err.index("making a kernel for gate_1")
    assert "Outputs match: 600 values" in done.out
    assert "faster: With 1 kernel in 3 layers" in done.out
    assert all(gate["passed"] for gate in json.loads((tmp_path / "out/tiny/gate_1/receipt.json").read_text())["gates"])


@pytest.mark.stack
def test_a_fleet_that_is_there_gets_every_problem_before_any_is_answered(api, runner, tmp_path, monkeypatch):
    script_timing(runner, monkeypatch, lambda _: timing(3))

    def progress(line):
        if line.startswith("waiting for gate") and "(1 of 2)" in line:
            api.staff()  # Until now, nobody could have answered.

    model = nn.Sequential(Lambda(lambda self, x: self.a(self.b(x)[0][..., :16] * torch.rand(()))[0]))
    model[0].a, model[0].b = Gate(16), Gate(32)
    _, receipt = fusewright.optimize_model(
        model.eval(), torch.randn(4, 32), out=tmp_path, min_gain=0.1, against_compile=True, progress=progress
    )
    runs = {run.id for run in fusewright.Client().list_runs().items}
    assert {swap.run_id for swap in receipt.swaps} == runs and len(runs) == 2
    assert receipt.outcome == "faster" and receipt.timing.compiled


@pytest.mark.gpu
def test_a_model_on_a_gpu_gets_triton_kernels(tmp_path):
    model, given = tiny().cuda(), tokens().cuda()
    faster, receipt = fusewright.optimize_model(model, given, out=tmp_path, min_gain=0.1, fleet=False)
    assert receipt.outcome == "faster" and "@triton.jit" in (tmp_path / "gate_1/kernel.py").read_text()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(faster, fullgraph=True)(given), model(given), rtol=1e-4, atol=1e-4)
    assert set(fusewright.kernel_counts(faster).values()) == {(1, 0)}
