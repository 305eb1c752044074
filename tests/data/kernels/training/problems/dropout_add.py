"""An activation, dropout and a residual sum."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, x, skip):
        return F.dropout(torch.sin(x), 0.25, self.training) + skip


def get_inputs():
    return [torch.randn(24, 64), torch.randn(24, 64)]
