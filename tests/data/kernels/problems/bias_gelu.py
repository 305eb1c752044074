"""Adds a per-column bias and applies the exact (erf) GELU."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))

    def forward(self, x):
        return F.gelu(x + self.bias)


rows = 1024
cols = 1027


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return [cols]
