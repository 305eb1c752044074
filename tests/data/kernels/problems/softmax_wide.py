"""Softmax over very long rows, so that every probability is tiny."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return torch.softmax(x, dim=-1)


rows = 48
cols = 32768


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return []
