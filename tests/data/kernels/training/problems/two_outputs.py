"""A residual sum, returned beside its activation."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x, skip):
        total = x + skip
        return torch.sin(total), total


def get_inputs():
    return [torch.randn(4, 24), torch.randn(4, 24)]
