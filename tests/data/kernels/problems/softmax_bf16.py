"""Softmax in bfloat16."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs():
    return [torch.rand(12, 1000).bfloat16()]


def get_init_inputs():
    return []
