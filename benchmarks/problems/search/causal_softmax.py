"""Softmax of attention scores under a causal mask."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, scores):
        n = scores.shape[-1]
        future = torch.arange(n)[None, :] > torch.arange(n)[:, None]
        return (scores * 0.125).masked_fill(future, float("-inf")).softmax(-1)


def get_inputs():
    return [torch.randn(16, 500, 500)]


def get_init_inputs():
    return []
