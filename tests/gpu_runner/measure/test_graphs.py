"""Timing in CUDA graphs. Here the children's usual calls stand in for replays; test_gates_on_gpu.py has real ones."""

import io

import pytest
from rich.console import Console

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.verdict import Verdict
from fusewright.cli.tables import _evidence
from gpu_runner.sandbox.processes import Child, ChildError
from gpu_runner.verify.cascade import judge
from gpu_runner.verify.gates.build import Build
from gpu_runner.verify.gates.timing import Speed
from tests.support.generating import problem
from tests.support.timings import disturb, time_briefly

PROBLEM = problem("x: return x.clone()", "torch.rand(4, 33)")


@pytest.fixture
def timed(runner, monkeypatch):
    """Times a kernel. `capture` answers for a child, and a replay of the kernel's is changed by `replayed`."""
    time_briefly(monkeypatch)
    disturb(monkeypatch, None)
    monkeypatch.setattr("gpu_runner.verify.gates.timing.GRAPH_DEVICES", ("cpu",))
    monkeypatch.setattr("gpu_runner.verify.gates.benchmark.MOST_CALLS", 3)
    call, graphs = Child.call, set()

    def run(capture, replayed=lambda samples: samples):
        def standing_in(child, method, *args, **options):
            if method == "use_graph" and capture:
                why = capture(args[0]) if args[1] else None
                (graphs.add if args[1] and not why else graphs.discard)(args[0])
                return why
            reply = call(child, method, *args, **options)
            if method == "limits":  # So the kernel is checked on another case before its graph is timed.
                return 1e6, reply[1]
            if method == "burst":
                reply["launches_ms"] = [0.004 if args[0] in graphs else 0.03] * len(args[1])
                if args[0] == "kernel" and "kernel" in graphs:
                    reply["samples"] = [replayed(samples) for samples in reply["samples"]]
            return reply

        monkeypatch.setattr(Child, "call", standing_in)
        prepared = runner.prepare(Problem(source=PROBLEM, dsl="cpp"))
        job = VerifyJob(prepared=prepared, source=PROBLEM.replace("class Model", "class ModelNew"))
        verdict = judge(runner.sandbox, job, lambda _: None, (Build(), Speed()))
        assert verdict.accepted, verdict.failure
        return Verdict.model_validate_json(verdict.model_dump_json())

    return run


def test_graphs_are_timed_against_graphs_and_each_row_says_so(timed):
    verdict = timed(lambda name: None)
    timing, graphs = verdict.timing, verdict.timing.graphs
    assert (timing.launch_ms, timing.baselines["eager"].launch_ms) == (0.03, 0.03)
    assert (graphs.launch_ms, graphs.baselines["eager"].launch_ms, graphs.uncaptured) == (0.004, 0.004, {})
    Console(file=(shown := io.StringIO()), width=200).print(*_evidence((), timing, verdict.machine))
    assert all(words in shown.getvalue() for words in ("launch", "eager, in a CUDA graph", "kernel, in a CUDA graph"))


def test_a_graph_that_misses_a_launch_gives_no_time(timed):
    graphs = timed(lambda name: None, lambda samples: samples[:1].expand_as(samples)).timing.graphs
    assert "replays fail" in graphs.uncaptured["kernel"] and graphs.label("kernel") == "kernel, not captured"
    assert (graphs.launch_ms, graphs.baselines["eager"].launch_ms) == (0.03, 0.004)


def crash(name):
    raise ChildError("its process was killed by SIGABRT")


@pytest.mark.parametrize(("capture", "says"), [(None, "none can be captured"), (crash, "SIGABRT")])
def test_a_capture_that_fails_costs_only_its_own_figures(timed, capture, says):
    verdict = timed(capture)
    assert verdict.timing.graphs is None and says in verdict.gates[-1].notes[-1]
