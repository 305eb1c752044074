"""Generates and checks kernels inside the test's own process, which is much quicker than a whole run."""

import functools
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
from torch._export.utils import _materialize_cpp_cia_ops

from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.schedule import Schedule, Splitting
from gpu_runner.compiler import compile_graph
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.compiler.passes.fuse import Program
from gpu_runner.problem.cases import INPUT_SETS
from gpu_runner.problem.loading import load_kernel, run_module
from gpu_runner.problem.source import embeddable
from gpu_runner.problem.special import SPECIAL_SETS
from gpu_runner.service.inspector import Inspector
from gpu_runner.verify.candidate.caller import Caller
from gpu_runner.verify.reference.reference import Reference
from gpu_runner.verify.tolerance import compare

# The second and third make tiny tensors take the paths of large ones: chunks, tiles, loops and tails.
SCHEDULES = [
    Schedule(),
    Schedule(splitting=Splitting(chunk=16, min_rows=1000, strided_chunk=6), tile=32, width=1, resident=16),
    Schedule(splitting=Splitting(min_rows=0), tile=64, width=4, resident=8, streaming=True),
]
_SCRATCH = tempfile.TemporaryDirectory()
_GRAPHS = {}
# Each export lists PyTorch's C++ operators some fifty times, in case a library has added one. No test's does.
_list_operators_once = functools.cache(_materialize_cpp_cia_ops)


def problem(body, inputs, init="pass"):
    """Writes a problem file from its three interesting parts. `body` starts with forward's parameters and a colon."""
    parameters, _, statements = body.partition(":")
    return f"""import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, {parameters}):
        {statements.strip()}


def get_inputs():
    return [{inputs}]
"""


def mismatch_of(reference, case, results, stress):
    """Judges as the gates do, so a result may also be that of another valid way to break the reference's ties."""
    comparisons = [compare(results[expected["name"]], expected, stress) for expected in case["expected"]]
    mismatch = next((found.mismatch for found in comparisons if found.mismatch), None)
    if mismatch and case["chooses"] and all(found.is_comparable for found in comparisons):
        return reference.reconsider(case, results, stress).mismatch
    return mismatch


@dataclass
class Generated:
    source: str
    program: Program
    reference: Reference

    def module(self):
        return run_module(self.source, "kernel.py", _SCRATCH.name)

    def model(self):
        return self.module().ModelNew(*self.reference.loaded.init_args())

    @torch.no_grad()
    def check(self, sets=(*INPUT_SETS, *SPECIAL_SETS), model=None, other_batches=True):
        """Compare with PyTorch by the gates' own rule, at the problem's batch size and at others."""
        loaded = self.reference.loaded
        if model is None:
            model = load_kernel(
                self.source, "kernel.py", loaded.packed_init_args(), loaded.problem, loaded.device, _SCRATCH.name
            )
        caller = Caller(model, loaded.device)
        checked = 0
        for label, case, stress in self._cases(sets, self.program.graph.other_batches() if other_batches else ()):
            if isinstance(case, str):
                continue
            caller.prepare(case["inputs"], case["state"], case["updated"], in_place=False, seed=case["seed"])
            reply = caller.call()
            assert reply.get("generator") == case["generator"]
            assert reply["form"] in case["forms"] and reply["faults"] == []
            assert all(set(reply["sharing"][name]) <= set(allowed) for name, allowed in case["sharing"].items())
            results = reply["results"]
            assert list(results) == [expected["name"] for expected in case["expected"]]
            mismatch = mismatch_of(self.reference, case, results, stress)
            assert mismatch is None, f"{label}: {mismatch}\n{loaded.problem.source}"
            checked += 1
        assert checked

    def _cases(self, sets, batches):
        trials = [(name, {}) for name in sets if name not in SPECIAL_SETS] + [("normal", batch) for batch in batches]
        for seed, (name, leading) in enumerate(trials):
            yield f"{name} {leading}", self.reference.case(name, seed, leading), INPUT_SETS[name].stress
        for placing in self.reference.special_placings(0) if set(sets) & set(SPECIAL_SETS) else ():
            if placing.name in sets:
                yield placing, self.reference.special_case(placing, 0), True


@torch.no_grad()
def generate(source, dsl="cpp", schedule=SCHEDULES[0], device="cpu", pins=False):
    """With `pins`, a large problem's kernel is checked at its reduced sizes."""
    reference = Reference(device, _SCRATCH.name)
    if pins:
        inspector, given = Inspector(device, _SCRATCH.name), Problem(source=source).model_dump_json()
        inspector.run_once(given, device)
        with mock.patch("torch._export.utils._materialize_cpp_cia_ops", _list_operators_once):
            graph = Graph.model_validate_json(inspector.export(2**32, emulated=True)[0])
        reference.load(Problem(source=inspector.forms(given)[0].source).model_dump_json())
        compiled = compile_graph(graph, dsl, schedule, embeddable(source))
        return Generated(compiled.source, compiled.program, reference)
    reference.load(Problem(source=source).model_dump_json())
    if (key := (source, device)) not in _GRAPHS:
        init_args, names = reference.loaded.init_args(), vars(reference.loaded.module)
        with mock.patch("torch._export.utils._materialize_cpp_cia_ops", _list_operators_once):
            _GRAPHS[key] = capture(reference.model, reference.inputs, device, init_args, names)
    compiled = compile_graph(_GRAPHS[key], dsl, schedule, embeddable(source))
    return Generated(compiled.source, compiled.program, reference)
