"""Mean cross-entropy of logits against integer class targets."""

import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, logits, targets):
        return F.cross_entropy(logits, targets)


rows = 2048
classes = 1000


def get_inputs():
    return [torch.rand(rows, classes), torch.randint(0, classes, (rows,))]


def get_init_inputs():
    return []
