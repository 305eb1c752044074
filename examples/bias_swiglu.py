"""What sits between the two GEMMs of a transformer's MLP: a bias, a SwiGLU gate and a sub-layer RMSNorm."""

import torch
import torch.nn.functional as F
from torch import nn

tokens = 512
width = 2048


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(2 * width))
        self.norm = nn.RMSNorm(width, eps=1e-6)

    def forward(self, x):
        gate, up = (x + self.bias).chunk(2, dim=-1)
        return self.norm(F.silu(gate) * up)


def get_inputs():
    return [torch.randn(tokens, 2 * width)]


def get_init_inputs():
    return [width]
