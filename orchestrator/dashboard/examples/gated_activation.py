"""A gated activation with a bias. Eager PyTorch makes three passes over memory where one will do."""

import torch
from torch import nn

tokens, width = 512, 2048


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2 * width))

    def forward(self, x):
        gate, value = (x + self.bias).chunk(2, dim=-1)
        return nn.functional.gelu(gate) * value


def get_inputs():
    return [torch.randn(tokens, 2 * width)]


def get_init_inputs():
    return [width]
