"""The log power spectrum of overlapping windows of audio."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, window, hop):
        super().__init__()
        self.hop = hop
        self.register_buffer("taper", torch.hann_window(window))

    def forward(self, audio):
        frames = audio.unfold(-1, len(self.taper), self.hop) * self.taper
        spectrum = torch.fft.rfft(frames)
        return torch.log1p(spectrum.real.square() + spectrum.imag.square())


def get_inputs():
    return [torch.randn(8, 80_000)]


def get_init_inputs():
    return [512, 160]
