"""Each row's values in ascending order."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, x):
        return torch.sort(x, dim=-1).values


def get_inputs():
    return [torch.randn(4096, 100)]


def get_init_inputs():
    return []
