"""Optimise a module that is already in memory."""

import torch
from torch import nn

import fusewright

block = nn.Sequential(nn.GroupNorm(8, 64), nn.Mish())
x = torch.randn(4, 64, 32, 32)

fast, receipt = fusewright.optimize(block, (x,))
print(receipt.summary)

with torch.no_grad():
    torch.testing.assert_close(fast(x), block(x))
