"""A bias for each channel, and a ReLU. Some of its own inputs lie exactly on the kink."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(5, 1))

    def forward(self, x):
        return torch.relu(x + self.bias)


def get_inputs():
    return [torch.randn(3, 5, 20).round(decimals=1)]
