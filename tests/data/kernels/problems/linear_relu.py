"""Linear layer followed by ReLU."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.relu(self.linear(x))


rows = 256
inner = 512
cols = 384


def get_inputs():
    return [torch.rand(rows, inner)]


def get_init_inputs():
    return [inner, cols]
