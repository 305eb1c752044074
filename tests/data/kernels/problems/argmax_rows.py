"""Where each row is largest."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, x):
        return x.argmax(dim=1)


def get_inputs():
    return [torch.rand(64, 500)]


def get_init_inputs():
    return []
