"""Sum of each row, keeping the reduced dimension."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return x.sum(dim=1, keepdim=True)


rows = 2048
cols = 4099


def get_inputs():
    return [torch.rand(rows, cols)]


def get_init_inputs():
    return []
