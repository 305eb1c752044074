"""Adds two tensors and applies leaky ReLU."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, a, b):
        return F.leaky_relu(a + b, self.slope)


rows = 1536
cols = 1024


def get_inputs():
    return [torch.rand(rows, cols), torch.rand(rows, cols)]


def get_init_inputs():
    return [0.1]
