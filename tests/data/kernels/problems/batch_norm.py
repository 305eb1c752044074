"""BatchNorm in training mode, which updates its running statistics."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.norm = nn.BatchNorm1d(features)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.rand(50, 40)]


def get_init_inputs():
    return [40]
