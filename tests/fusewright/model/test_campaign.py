"""Compiling, checking and judging a whole model, the agents' kernels, and the two front doors."""

import json
import threading

import pytest
import torch
from torch import nn

import fusewright
from agent_runtime.contracts.problem import sha256
from agent_runtime.errors import NoKernelError
from fusewright import InputError, ModelReceipt
from fusewright.model.outputs import Reference, WrongOutputError
from fusewright.model.workload import Workload
from gpu_runner.measure.contention import OTHER_JOBS
from tests.support.paths import ROOT, STORED
from tests.support.timings import disturb, script_timing, timing
from tests.support.whole_models import load, optimized, quick, script_times, tiny, tokens, with_agents

MODEL_FILE = f"""import sys
sys.path.append({str(ROOT)!r})
from tests.support.whole_models import tiny as get_model, tokens
print("loading")
def get_inputs():
    return {{"tokens": tokens()}}
"""
x = torch.linspace(-2, 2, 96).view(2, 6, 8)


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    script_times(monkeypatch)


class Lambda(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def generating(model, given):
    return model.generate(given, 3)


@torch.no_grad()
def test_the_returned_model_is_a_shallow_copy_and_no_runner_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("fusewright.model.api.start_runner", None)
    model = tiny()
    model.lock = threading.Lock()
    faster, receipt = optimized(model, tokens(), tmp_path)
    torch.testing.assert_close(faster(tokens()), model(tokens()))
    assert (fusewright.kernel_counts(model), faster.embed.weight is model.embed.weight) == ({}, True)
    assert fusewright.kernel_counts(faster) == {"": (1, 0)}
    assert [(swap.group.name, swap.decision, swap.hits) for swap in receipt.swaps] == [("graph_1", "kept", 1)]
    assert (receipt.outputs.values, receipt.speedup) == (2 * 6 * 16, pytest.approx(2))
    assert ModelReceipt.model_validate_json((tmp_path / "receipt.json").read_text()) == receipt
    plan = receipt.plan
    assert plan.attainable_speedup == pytest.approx(20 / (10 - sum(group.gain_ms for group in plan.groups)))
    assert str(plan).startswith("Tiny: one run takes 20 ms, and 10 ms when") and "graph_1: kept" in repr(receipt)
    assert max(map(len, f"{plan!r}\n{receipt}".splitlines())) <= 120
    assert plan.groups[0].source.startswith("whole_models.py:")


@torch.no_grad()
def test_an_export_generates_the_same_tokens_from_another_prompt_with_a_growing_cache(tmp_path):
    _, receipt = optimized(tiny(), tokens(), tmp_path, run=generating)
    assert [swap.hits for swap in receipt.swaps] == [1, 2]
    model = load(tmp_path).apply(tiny())
    assert torch.equal(model.generate(tokens(3, 14), 5), tiny().generate(tokens(3, 14), 5))
    assert fusewright.kernel_counts(model) == {"": (5, 0)}


@pytest.mark.sweep
@torch.no_grad()
def test_an_export_updates_a_slice_in_place_and_serves_each_side_of_a_graph_break(tmp_path):
    def forward(_, x):
        x.mul_(2)
        torch._dynamo.graph_break()
        return x.sum(-1)

    optimized(Lambda(forward), x, tmp_path)
    model, ours, theirs = load(tmp_path).apply(Lambda(forward)), x.repeat(1, 1, 2), x.repeat(1, 1, 2)
    for _ in range(2):
        torch.testing.assert_close(model(ours[..., 8:]), forward(None, theirs[..., 8:]))
    assert torch.equal(ours, theirs) and fusewright.kernel_counts(model) == {"": (2, 0)}


@pytest.mark.sweep
@torch.no_grad()
def test_layers_that_a_run_calls_itself_are_compiled_and_refresh_forgets_frozen_weights(tmp_path):
    def run(model, x):
        return model["last"](model["first"](x))

    torch.manual_seed(0)
    model = nn.ModuleDict({"first": nn.Linear(64, 64), "last": nn.Identity()}).eval()
    optimized(model, given := torch.randn(32, 64), tmp_path, run=run, freeze=True)
    (kit := load(tmp_path)).apply(model)
    run(model, given), run(model, given)
    model["first"].weight.data.mul_(2)
    kit.refresh(model)
    torch.testing.assert_close(run(model, given), nn.Linear.forward(model["first"], given))
    assert kit.counts(model) == {"first": (3, 0)}


def test_a_model_that_is_no_faster_is_left_as_it_was(tmp_path, monkeypatch):
    script_times(monkeypatch, compiled_ms=21)
    model, receipt = optimized(tiny(), tokens(), tmp_path)
    assert (receipt.outcome, receipt.speedup, receipt.swaps[0].decision) == ("unchanged", 1, "no faster")
    assert "It took 21 ms, and the original 20 ms: " in receipt.summary and "is outside its kernels" in receipt.summary
    assert fusewright.kernel_counts(model) == fusewright.kernel_counts(load(tmp_path).apply(tiny())) == {}


def test_a_model_that_is_wrong_when_compiled_is_left_as_it_was(tmp_path):
    model, receipt = optimized(Lambda(lambda _, x: x * (2 if torch.compiler.is_compiling() else 3)), x, tmp_path)
    assert (receipt.outcome, receipt.swaps[0].decision, fusewright.kernel_counts(model)) == ("unchanged", "wrong", {})
    assert "other results when compiled" in receipt.summary and not list(tmp_path.glob("graph_*"))


def test_on_a_busy_machine_the_model_is_compiled_and_no_speed_up_is_claimed(tmp_path, monkeypatch):
    disturb(monkeypatch, OTHER_JOBS)
    model, receipt = optimized(tiny(), tokens(), tmp_path)
    assert (receipt.outcome, receipt.speedup, list(fusewright.kernel_counts(model))) == ("inconclusive", 1, [""])
    assert "no speed-up is claimed" in receipt.summary and receipt.plan.contention == OTHER_JOBS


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


@torch.no_grad()
def test_a_faster_kernel_replaces_its_piece_in_the_export_and_its_problem_holds_no_weights(tmp_path):
    counting = quick(after_kernel("torch.kernel_calls.append(1)"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "kernel_calls", calls := [], raising=False)
        _, receipt = with_agents(tiny(), tokens(), tmp_path, counting, max_kernels=1)
        (kept,) = [swap for swap in receipt.swaps[1:] if swap.decision == "kept"]
        assert (receipt.speedup, kept.end_to_end.median, kept.run_id) == (pytest.approx(4), pytest.approx(2), "a-run")
        model, other = load(tmp_path).apply(tiny()), tiny()
        calls.clear()
        for each in (model, other):
            each.gate.norm.weight.mul_(2)
        for _ in range(2):
            torch.testing.assert_close(model(tokens()), other(tokens()))
    assert len(calls) == 2 and len((tmp_path / kept.group.name / "problem.py").read_text()) < 2000


@pytest.mark.sweep
@torch.no_grad()
def test_kernels_for_graphs_with_dynamic_sizes_serve_other_lengths(tmp_path):
    _, receipt = with_agents(tiny(), tokens(), tmp_path, quick(), run=generating)
    assert sum(swap.decision == "kept" and bool(swap.run_id) for swap in receipt.swaps) > 1
    assert any("@hint" in problem.read_text() for problem in tmp_path.glob("*/problem.py"))
    model = load(tmp_path).apply(tiny())
    for given in (tokens(3, 9), tokens(2, 600)):
        assert torch.equal(model.generate(given, 3), tiny().generate(given, 3))


@pytest.mark.sweep
def test_a_convolution_that_the_compiler_rewrote_is_cut_out_as_it_was_written(tmp_path):
    def make(problems):
        sources.extend(source for _, source in problems)
        return [NoKernelError("too hard")] * len(problems)

    torch.manual_seed(0)
    sources = []
    layers = [layer for n in (8, 16) for layer in (nn.Conv2d(n, 2 * n, 3), nn.BatchNorm2d(2 * n), nn.ReLU())]
    with_agents(nn.Sequential(*layers).eval(), torch.randn(1, 8, 12, 12), tmp_path, make, freeze=True)
    counts = [(source.count("aten.convolution("), source.count("batch_norm_legit_no_training(")) for source in sources]
    assert counts.count((1, 1)) == 2


@pytest.mark.parametrize(
    ("line", "gain", "decision", "reason"),
    [
        ("pass", 1, "no faster", "1.00). The compiler's kernel takes 1 ms a call, which is 10% of the run"),
        ("out[0].mul_(1.0005)", 2, "wrong", "the output['logits']"),
        ("raise OSError('no device')", 2, "wrong", "no device"),
    ],
)
def test_a_kernel_that_is_slow_or_wrong_in_the_model_is_dropped(tmp_path, monkeypatch, line, gain, decision, reason):
    script_times(monkeypatch, kernel_gain=gain)
    _, receipt = with_agents(tiny(), tokens(), tmp_path, quick(after_kernel(line)), max_kernels=1)
    swap = receipt.swaps[1]
    assert (swap.decision, reason in swap.reason) == (decision, True), swap.reason
    assert (receipt.speedup, list(tmp_path.glob("*/kernel.py"))) == (pytest.approx(2), [])


def test_the_summary_says_which_kernels_were_not_tried_and_why(tmp_path):
    model = Lambda(lambda _, x, y: (x.exp(), y.sum(0)))
    _, receipt = with_agents(model, (x, x[0, :5] + 1), tmp_path, lambda _: [NoKernelError("too hard")], max_kernels=1)
    assert "Of 2 hot kernels for the agents, 1 was left as the compiler made it; 1 was not tried" in receipt.summary


def test_a_changed_token_is_a_wrong_output_even_if_the_run_returns_only_text():
    def run(model, given):
        return " ".join(map(str, model.generate(given, 2)[0].tolist()))

    reference, other = Reference(tiny(), Workload.of(tiny(), tokens(), run)), tiny()
    assert reference.check(other).exact == 1
    other.generate = lambda given, count: type(other).generate(other, given, count).flip(1)
    with pytest.raises(WrongOutputError, match="the output is not the same"):
        reference.check(other)
    (other := tiny()).gate.scale *= 1.001
    with pytest.raises(WrongOutputError, match="the first forward pass"):
        reference.check(other)


def test_under_autocast_float32_outputs_are_held_to_the_narrow_types_rounding():
    def run(model, x):
        with torch.autocast("cpu"):
            return model(x)

    def scaled(by):
        return Lambda(lambda self, x: self.linear(x).float() * by, linear=linear)

    torch.manual_seed(0)
    linear = nn.Linear(8, 16)
    reference = Reference(scaled(1), Workload.of(linear, x, run))
    assert (reference.fault_of(scaled(1.004)), bool(reference.fault_of(scaled(1.5)))) == ("", True)


def test_an_export_replaces_an_earlier_one_but_nothing_of_the_users(tmp_path):
    optimized(tiny(), tokens(), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    graph = tmp_path / "graph_1.py"
    graph.write_text((text := graph.read_text()) + "# mine\n")
    with pytest.raises(InputError, match=r"graph_1\.py has been edited"):
        optimized(nn.Identity(), x, tmp_path)
    graph.write_text(text)
    _, receipt = optimized(nn.Identity(), x, tmp_path)
    assert receipt.summary == "Identity is left as it was, because Dynamo finds nothing in it to compile."
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert (graph.exists(), (earlier / graph.name).read_text(), (tmp_path / "notes.txt").exists()) == (
        False,
        text,
        True,
    )
    assert earlier.name in receipt.notes[-1] and list(fusewright.kernel_counts(load(earlier).apply(tiny()))) == [""]
    (tmp_path / "receipt.json").write_text("{}")
    with pytest.raises(InputError, match="is not from an earlier export"):
        optimized(nn.Identity(), x, tmp_path)


def test_an_export_by_an_earlier_release_is_kept_whole(tmp_path):
    files = {name: f"# {name}\n" for name in ("__init__.py", "swaps.py", "bindings.py", "gate_1/kernel.py")}
    receipt = json.loads((STORED / "whole-model/receipt.json").read_text())
    files["receipt.json"] = json.dumps(receipt | {"files": {name: sha256(text) for name, text in files.items()}})
    (tmp_path / "gate_1").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    optimized(nn.Identity(), x, tmp_path)
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert {name: (earlier / name).read_text() for name in files} == files and not (tmp_path / "swaps.py").exists()


def test_a_model_that_training_would_change_is_refused_and_left_as_it_was():
    model = nn.BatchNorm1d(6)
    with pytest.raises(InputError, match=r"changes its buffer running_mean.*model\.eval\(\)"):
        fusewright.plan_model(model, x)
    assert (int(model.num_batches_tracked), float(model.running_mean.abs().sum())) == (0, 0)


@pytest.mark.parametrize(
    ("model", "inputs", "run", "cause"),
    [
        (generating, x, None, "expected a torch.nn.Module"),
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
        fusewright.plan_model(model, inputs, run=run)


def test_the_command_plans_without_writing_and_keeps_the_models_prints_out_of_its_json(cli, tmp_path):
    (tmp_path / "tiny.py").write_bytes(b"\xef\xbb\xbf" + MODEL_FILE.replace("\n", "\r\n").encode())
    done = cli("optimize-model", "tiny.py", "--plan", "--min-gain", "5%", "--json")
    assert (done.json["compiled_ms"], bool(done.json["groups"]), "loading" in done.err) == (10, True, True)
    assert not (tmp_path / "out").exists()


def test_the_command_states_the_plan_first_and_ends_with_a_checked_faster_model(cli, tmp_path):
    (tmp_path / "tiny.py").write_text(MODEL_FILE)
    done = cli("optimize-model", "tiny.py", "--example-sizes")
    assert done.code == 0 and done.err.index("at best") < done.err.index("timing the whole model")
    assert "Outputs match: 192 values" in done.out and "faster: Compiled, Tiny is 2" in done.out
    assert [path.name for path in (tmp_path / "out/tiny").glob("graph_*.py")] == ["graph_1.py"]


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
def test_a_fleet_gets_every_problem_before_any_is_answered_and_its_kernels_pass_the_gates(
    api, runner, tmp_path, monkeypatch
):
    script_timing(runner, monkeypatch, lambda _: timing(3))

    def progress(line):
        if line.startswith("waiting for 2 kernels"):
            api.staff()  # Until now, nobody could have answered.

    model = Lambda(lambda self, x, y: (self.gate(x), (y.exp() * y).sum(0)), gate=tiny().gate).eval()
    inputs, options = (x.view(6, 16), x[0, :5] + 1), {"against_compile": True, "other_sizes": False}
    _, receipt = fusewright.optimize_model(model, inputs, out=tmp_path, fleet=True, progress=progress, **options)
    runs = {run.id for run in fusewright.Client().list_runs().items}
    assert {swap.run_id for swap in receipt.swaps[1:] if swap.decision == "kept"} == runs and len(runs) == 2
    assert receipt.outcome == "faster" and receipt.timing.compiled
    receipts = [json.loads(path.read_text()) for path in tmp_path.glob("*/receipt.json")]
    assert [all(gate["passed"] for gate in each["gates"]) for each in receipts] == [True, True]


@pytest.mark.gpu
def test_a_model_on_a_gpu_gets_triton_kernels(tmp_path):
    model, given = tiny().cuda(), tokens().cuda()
    _, receipt = optimized(model, given, tmp_path)
    assert receipt.outcome == "faster" and "@triton.jit" in (tmp_path / "graph_1.py").read_text()
    faster = load(tmp_path).apply(tiny().cuda())
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(faster(given), model(given), rtol=1e-4, atol=1e-4)
    assert fusewright.kernel_counts(faster) == {"": (2, 0)}
