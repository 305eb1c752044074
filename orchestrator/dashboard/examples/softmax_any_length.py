"""A softmax with a soft cap on its logits. The hint asks for one kernel that serves every length."""

import torch
from torch import nn

rows = 256
length = 4096  # @hint: length in range(16, 16384)


class Model(nn.Module):
    def forward(self, logits):
        return (30 * torch.tanh(logits / 30)).softmax(-1)


def get_inputs():
    return [torch.randn(rows, length)]
