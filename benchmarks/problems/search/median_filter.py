"""The median of each pixel's 3 by 3 neighbourhood."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def forward(self, image):
        padded = F.pad(image, (1, 1, 1, 1), mode="replicate")
        return padded.unfold(2, 3, 1).unfold(3, 3, 1).flatten(-2).median(-1).values


def get_inputs():
    return [torch.randn(2, 3, 256, 256)]


def get_init_inputs():
    return []
