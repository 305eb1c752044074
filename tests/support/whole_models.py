"""Small whole models, and kernels for them that skip the tuning and the gates."""

import functools
import time
import types

import torch
from torch import nn
from torch.nn import functional as F

from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.receipt import Receipt
from fusewright.model.campaign import Campaign
from tests.support.generating import generate
from tests.support.paths import STORED
from tests.support.timings import disturb

RECEIPT = Receipt.model_validate_json((STORED / "v1/receipt.json").read_text())


def virtual_time():
    """Stands in for `time` where whole models are timed. Only readings and sleeps move it, so load does not."""
    now_s = 0.0

    def advance(by_s=1e-5):
        nonlocal now_s
        now_s += by_s
        return now_s

    return types.SimpleNamespace(perf_counter=advance, sleep=advance)


def dawdle(wait_s=0.004):
    """Export does not see it, so a kernel is faster than its layer. Under `hurry` it takes no real time."""
    if not torch.compiler.is_compiling():
        getattr(time, "virtual_sleep", time.sleep)(wait_s)


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop, self.scale = nn.LayerNorm(width), nn.Dropout(0.5), 0.5
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x, *, shift=None):
        dawdle()
        y = self.drop(F.silu(self.norm(x))) * self.scale
        return (y if shift is None else y + shift), None


class Memory:
    """Stands for a cache of keys and values: an object that no kernel can be given."""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate = Gate(width)

    def forward(self, x, memory):
        return x + self.gate(x, shift=x.mean(1, keepdim=True))[0]


class Tiny(nn.Module):
    def __init__(self, width=32, depth=3):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, Memory())
        return {"logits": x @ self.embed.weight.T}

    def generate(self, tokens, count):
        for _ in range(count):
            tokens = torch.cat([tokens, self(tokens)["logits"][:, -1:].argmin(-1)], 1)
        return tokens


def tiny(**sizes):
    torch.manual_seed(0)
    return Tiny(**sizes).eval()


def tokens(batch=2, length=6):
    return torch.arange(batch * length).view(batch, length) * 7 % 50


@functools.cache
def kernel_for(source):
    return generate(source).source


def quick(change=lambda kernel: kernel):
    def make(problems):
        kernels = [change(kernel_for(source)) for _, source in problems]
        return [Optimized(run_id="a-run", outcome="kernel", kernel=kernel, receipt=RECEIPT) for kernel in kernels]

    return make


def planned(model, inputs, run=None, min_gain=0.1):
    campaign = Campaign(model, inputs, run, lambda _: None)
    return campaign, campaign.plan(RECEIPT.machine, min_gain)


def optimized(model, inputs, out, make=None, run=None, max_kernels=4):
    campaign, plan = planned(model, inputs, run)
    with campaign.scratch():
        campaign.pursue(make or quick(), max_kernels)
        return campaign.conclude(plan, out, against_compile=False)


def hurry(monkeypatch):
    for name in ("campaign.SWAP_S", "campaign.FINAL_S", "calls.PROFILE_MS", "bounds.PROBE_S"):
        monkeypatch.setattr(f"fusewright.model.{name}", 0)
    clock = virtual_time()
    for module in ("fusewright.model.workload", "fusewright.model.bounds"):
        monkeypatch.setattr(f"{module}.time", clock)
    # Where a layer could see the clock, its kernel would count it as state that keeps changing.
    monkeypatch.setattr(time, "virtual_sleep", clock.sleep, raising=False)
    disturb(monkeypatch, None)
    monkeypatch.setattr("gpu_runner.measure.roofline._CPU_GEMM_SIDE", 64)
    monkeypatch.delenv("FUSEWRIGHT_STRICT", raising=False)
