"""Softmax over the last dimension of a small matrix."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return torch.softmax(x, dim=-1)


rows = 12
cols = 1000


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return []
