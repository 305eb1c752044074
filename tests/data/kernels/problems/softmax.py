"""Softmax over the last dimension."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return torch.softmax(x, dim=-1)


rows = 1024
cols = 2051


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return []
