"""A small whole model, timings made to order, and kernels for its pieces that skip the tuning and the gates."""

import dataclasses
import functools
import runpy
import types

import torch
from torch import nn
from torch.nn import functional as F

import fusewright
from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.receipt import Receipt
from fusewright.backend.explain import reports_on
from fusewright.model.campaign import Campaign
from fusewright.model.workload import Workload
from tests.support.generating import generate
from tests.support.paths import STORED
from tests.support.timings import disturb

RECEIPT = Receipt.model_validate_json((STORED / "v1/receipt.json").read_text())


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(width), 0.5
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        return F.silu(self.norm(x)) * self.scale


class Cache:
    seen = None


class Tiny(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed, self.gate = nn.Embedding(16, width), Gate(width)

    def forward(self, tokens, cache=None):
        x = self.embed(tokens)
        if cache is not None:
            cache.seen = x if cache.seen is None else torch.cat([cache.seen, x], 1)
            x = cache.seen.mean(1, keepdim=True)
        return {"logits": self.gate(x)}

    def generate(self, tokens, count):
        cache, chosen = Cache(), [tokens]
        for _ in range(count):
            chosen.append(self(chosen[-1], cache=cache)["logits"].argmax(-1))
        return torch.cat(chosen, 1)


def tiny(**sizes):
    torch.manual_seed(0)
    return Tiny(**sizes).eval()


def tokens(batch=2, length=6):
    return (torch.arange(batch * length).view(batch, length) * 7 % 16).clone()


def load(folder):
    return types.SimpleNamespace(**runpy.run_path(str(folder / "__init__.py")))


@functools.cache
def kernel_for(source):
    return generate(source).source


def quick(change=lambda kernel: kernel):
    def make(problems):
        kernels = [change(kernel_for(source)) for _, source in problems]
        return [Optimized(run_id="a-run", outcome="kernel", kernel=kernel, receipt=RECEIPT) for kernel in kernels]

    return make


def optimized(model, inputs, out, other_sizes=False, **options):
    return fusewright.optimize_model(model, inputs, out=out, other_sizes=other_sizes, progress=None, **options)


def with_agents(model, inputs, out, make, run=None, max_kernels=4, freeze=False):
    plan = (campaign := Campaign(model, inputs, run, lambda _: None, freeze)).plan(0.01)
    campaign.pursue(make, max_kernels)
    return campaign.conclude(plan, out, against_compile=False, other_sizes=False)


def script_times(monkeypatch, compiled_ms=10, kernel_gain=2):
    """A run of the original takes 20 ms. Each kernel by the agents divides the compiled model's time by its gain, and
    each call of a compiler's kernel takes 1 ms, which is ten times its bound."""

    def time_ms(_, model):
        kits = [kit for layer in model.modules() if (kit := getattr(layer.forward, "kit", None))]
        programs = [graph.program for kit in kits[:1] for graph in kit.graphs if graph.program]
        return compiled_ms / kernel_gain ** sum(len(program.kernels) for program in programs) if kits else 20

    def report(found):
        kernels = (dataclasses.replace(k, time_ms=k.calls, bound_ms=k.calls / 10) for k in found.kernels)
        return dataclasses.replace(found, kernels=tuple(sorted(kernels, key=lambda kernel: -len(kernel.lines))))

    monkeypatch.setattr(Workload, "time_ms", time_ms)
    monkeypatch.setattr("fusewright.model.planning.reports_on", lambda record: list(map(report, reports_on(record))))
    for name in ("campaign.FINAL_S", "trials.TRIAL_S"):
        monkeypatch.setattr(f"fusewright.model.{name}", 0)
    monkeypatch.setattr("gpu_runner.measure.roofline._CPU_GEMM_SIDE", 64)
    disturb(monkeypatch, None)
