"""A mixture of experts: each token goes through the two small MLPs that its router chooses."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self, width, hidden, experts):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(torch.randn(experts, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / hidden**0.5)

    def forward(self, tokens):
        scores, chosen = self.router(tokens).topk(2, -1)
        weights, out = scores.softmax(-1), torch.zeros_like(tokens)
        for expert in range(len(self.up)):
            rows, slots = torch.where(chosen == expert)
            hidden = F.silu(tokens[rows] @ self.up[expert])
            out.index_add_(0, rows, hidden @ self.down[expert] * weights[rows, slots, None])
        return out


def get_inputs():
    return [torch.randn(128, 256)]


def get_init_inputs():
    return [256, 64, 32]
