"""The distances from each point of a cloud to its 8 nearest neighbours."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, points):
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
        return distances.topk(8, largest=False).values


def get_inputs():
    return [torch.randn(2, 1024, 3)]


def get_init_inputs():
    return []
