"""The eight largest logits of each row, with their indices."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, logits):
        return torch.topk(logits, 8, dim=-1)


def get_inputs():
    return [torch.randn(256, 8000)]


def get_init_inputs():
    return []
