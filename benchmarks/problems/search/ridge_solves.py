"""Many small ridge regressions, each solved through its normal equations."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, features, targets):
        gram = features.mT @ features + torch.eye(features.shape[-1], device=features.device)
        return torch.linalg.solve_ex(gram, features.mT @ targets).result


def get_inputs():
    return [torch.randn(2048, 24, 8), torch.randn(2048, 24, 1)]


def get_init_inputs():
    return []
