"""RMS normalisation with a learned per-column weight."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.eps) * self.weight


batch = 8
tokens = 128
cols = 1024


def get_inputs():
    return [torch.randn(batch, tokens, cols)]


def get_init_inputs():
    return [cols, 1e-5]
