"""A router's choice of experts. The generator cannot write a top-k, so this needs a language model."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, logits):
        return logits.topk(4, dim=-1)


def get_inputs():
    return [torch.randn(8192, 128)]
