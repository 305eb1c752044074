"""Dropout that shows in the output only as one number."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, x):
        return F.dropout(torch.sin(x), 0.25, self.training).mean()


def get_inputs():
    return [torch.randn(24, 64)]
