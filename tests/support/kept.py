"""Kernels for the store of kept kernels, assembled as a search would but with no gates, and models that use them."""

import functools
import tempfile

import torch
from torch import nn

from agent_runtime.contracts.jobs import AssembleJob
from agent_runtime.contracts.problem import Inspection, Prepared, Problem, sha256
from agent_runtime.contracts.schedule import Partition
from gpu_runner.compiler.frontend.capture import capture
from gpu_runner.problem.loading import load_problem
from gpu_runner.service.assembly import assemble
from gpu_runner.service.inspector import Inspector
from orchestrator.storage.kernel_store import KernelStore
from tests.support.generating import problem
from tests.support.whole_models import RECEIPT

ROUTER = problem(
    "x, k: w, i = self.gate(x).softmax(-1).topk(k, dim=-1); return w / w.sum(-1, keepdim=True), i",
    "torch.randn(6, 16), 2",
    "self.gate = nn.Linear(16, 8, bias=False)",
)
# It counts its calls, and is other mathematics than the reference's: the softmax is of the chosen scores alone.
ROUTER_CODE = """class ModelNew(Model):
    def forward(self, x, k):
        torch.kernel_calls.append(len(x))
        scores, chosen = (x @ self.gate.weight.T).topk(k)
        return scores.softmax(-1), chosen
"""


class Block(nn.Module):
    """It has the router's operators under other names and in other words, in the middle of its own."""

    def __init__(self, experts=8):
        super().__init__()
        self.scorer, self.values = nn.Linear(16, experts, bias=False), nn.Embedding(experts, 16)

    def forward(self, hidden):
        flat = hidden.tanh().view(-1, 16)
        share, expert = torch.topk(torch.softmax(self.scorer(flat), dim=1), 2)
        share = share.div(share.sum(dim=1, keepdim=True))
        return hidden + (self.values(expert) * share[..., None]).sum(1).view(hidden.shape)


def blocks(count=2, **sizes):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(**sizes) for _ in range(count))).eval()


@functools.cache
def _graph(source, backward, in_eval=False):
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_problem(Problem(source=source, eval=in_eval), "cpu", folder)
        return capture(loaded.model(), loaded.inputs(0), "cpu", loaded.init_args(), vars(loaded.module), None, backward)


def keep(source=ROUTER, code=ROUTER_CODE, target=None, **options):
    """Stores the code as the verified kernel of the problem, and returns its folder."""
    given = Problem(source=source, dsl="cpp", **options)
    return keep_for(given, _graph(source, given.backward, given.eval), code, target)


def keep_for(given, graph, code, target=None):
    here = Inspector("cpu", "").machine("cpu")["target"]
    prepared = Prepared(problem=given, machine=RECEIPT.machine.model_copy(update={"target": target or here}))
    kernel = assemble(AssembleJob(prepared=prepared, graph=graph, code=code)).source
    facts = {"author": "model", "kernel_sha256": sha256(kernel), "machine": prepared.machine, "problem": "router.py"}
    receipt = RECEIPT.model_copy(update=facts | given.model_dump(include={"eval", "freeze", "tf32", "backward"}))
    inspection = Inspection(prepared=prepared, graph=graph, partition=Partition(regions=(), delegated=()), reference="")
    return KernelStore().folder / KernelStore().keep(inspection, kernel, receipt)
