"""A learned filter along each channel's sequence, applied through the FFT."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, channels, length):
        super().__init__()
        self.response = nn.Parameter(torch.randn(channels, length // 2 + 1))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.response, x.shape[-1])


def get_inputs():
    return [torch.randn(16, 128, 256)]


def get_init_inputs():
    return [128, 256]
