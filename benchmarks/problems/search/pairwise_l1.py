"""The L1 distance from each embedding to each prototype."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, prototypes, width):
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(prototypes, width))

    def forward(self, embeddings):
        return torch.cdist(embeddings, self.prototypes, p=1)


def get_inputs():
    return [torch.randn(256, 128)]


def get_init_inputs():
    return [200, 128]
