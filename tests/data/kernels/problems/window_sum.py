"""The sum of each two neighbours in a row."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return x[:, :-1] + x[:, 1:]


def get_inputs():
    return [torch.randn(15, 201)]
