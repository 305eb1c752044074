"""Zeroes what a mask leaves out; its own mask leaves out nothing."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x, keep):
        return x * keep


def get_inputs():
    return [torch.rand(8, 40), torch.ones(8, 40, dtype=torch.bool)]


def get_init_inputs():
    return []
