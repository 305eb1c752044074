"""Judges Liger's RMSNorm, SwiGLU and cross-entropy under `--backward`, and compares each verdict with its label.

Liger is given as a folder that holds its installed wheel. Without a GPU, its kernels run in the Triton emulator.
The labels are model-labelled, from reading the source of Liger 0.8.7.
"""

import argparse
import os
import re
from pathlib import Path
from typing import NamedTuple

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from agent_runtime.core.findings import classify
from gpu_runner.service.runner import Runner

_MODULE = """import torch
import torch.nn.functional as F
{imports}

class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        {state}

    def forward(self, {arguments}):
        return {result}


def get_inputs():
    return [{inputs}]
"""


class Operator(NamedTuple):
    module: str
    function: str
    arguments: str
    reference: str
    inputs: str
    state: str = ""
    allow_ops: tuple[str, ...] = ()
    """What Liger leaves to PyTorch."""

    def source(self, name: str, result: str, imports: str = "") -> str:
        return _MODULE.format(**self._asdict(), name=name, result=result, imports=imports)


RMS_NORM = Operator(
    "rms_norm",
    "LigerRMSNormFunction",
    "x",
    "x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight",
    "torch.randn(6, 100)",
    "self.weight = torch.nn.Parameter(torch.ones(100))",
    ("sum",),
)
SWIGLU = Operator("swiglu", "LigerSiLUMulFunction", "a, b", "F.silu(a) * b", "torch.randn(6, 100), torch.randn(6, 100)")
MEAN_LOSS = Operator(
    "cross_entropy",
    "LigerCrossEntropyFunction",
    "x, y",
    "F.cross_entropy(x, y)",
    "torch.randn(6, 100), torch.randint(100, (6,)).index_fill(0, torch.tensor([1, 4]), -100)",
    allow_ops=("ne", "sum", "mul", "max", "min", "lt", "ge", "equal"),
)
TOKEN_LOSSES = MEAN_LOSS._replace(reference="F.cross_entropy(x, y, reduction='none')")


class Label(NamedTuple):
    operator: Operator
    call: str
    """How Liger's `apply` is called."""
    says: str
    """What the rejection says. It is empty for a kernel that is accepted."""


LABELS = {
    "RMSNorm": Label(RMS_NORM, "apply(x, self.weight, 1e-6)", "changed the upstream gradient"),
    "RMSNorm, in_place=False": Label(RMS_NORM, "apply(x, self.weight, 1e-6, 0.0, 'llama', False)", ""),
    "SwiGLU": Label(SWIGLU, "apply(a, b)", "backward pass changed input 0"),
    "SwiGLU on copies": Label(SWIGLU, "apply(a.clone(), b.clone())", "backward pass changed saved tensor 0"),
    "cross-entropy": Label(MEAN_LOSS, "apply(x, y, None)[0]", "forward pass changed input 0"),
    "cross-entropy on a copy": Label(MEAN_LOSS, "apply(x.clone(), y, None)[0]", "backward pass changed saved tensor 0"),
    "cross-entropy on a copy, reduction='none'": Label(
        TOKEN_LOSSES, "apply(x.clone(), y, None, -100, 0.0, 0.0, 'none')[0]", ""
    ),
}


def agrees(runner: Runner, folder: Path, name: str, label: Label) -> bool:
    operator = label.operator
    problem = Problem(source=operator.source("Model", operator.reference), dsl="triton", backward=True)
    imports = f"import sys\nsys.path.append({str(folder)!r})\n"
    imports += f"from liger_kernel.ops.{operator.module} import {operator.function}\n"
    kernel = operator.source("ModelNew", f"{operator.function}.{label.call}", imports)
    job = VerifyJob(prepared=runner.prepare(problem), source=kernel, allow_ops=operator.allow_ops, timing=False, seed=1)
    verdict = runner.verify(job)
    is_as_labelled = bool(verdict.failure and label.says in verdict.failure.detail) if label.says else verdict.accepted
    print(f"{'ok' if is_as_labelled else 'MISS':4} {name} ({verdict.evidence}): {classify(verdict)[1]}")
    for note in (note for gate in verdict.gates for note in gate.notes):
        print(f"       note: {note}", flush=True)
    return is_as_labelled


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds liger_kernel/")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    args = parser.parse_args()
    if not ((folder := args.folder.resolve()) / "liger_kernel").is_dir():
        parser.error(f"{folder} holds no liger_kernel/; `make bench-liger` installs it")
    os.environ["FUSEWRIGHT_READABLE"] = os.pathsep.join(filter(None, [os.getenv("FUSEWRIGHT_READABLE"), str(folder)]))
    with Runner() as runner:
        results = [agrees(runner, folder, name, label) for name, label in LABELS.items() if re.search(args.only, name)]
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
