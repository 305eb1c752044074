"""Two tied scales on a channels-last image, and a view of that image."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Parameter(torch.rand(8, 1, 1))

    def forward(self, x):
        return x * self.first + self.second, x[:, 0]


def get_inputs():
    return [torch.randn(4, 6, 5, 8).permute(0, 3, 1, 2)]


def get_init_inputs():
    return []
