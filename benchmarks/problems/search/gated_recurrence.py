"""A gated linear recurrence over time, as in minGRU."""

import torch
from torch import nn


class Model(nn.Module):
    def forward(self, gates, values):
        state, states = torch.zeros_like(values[:, 0]), []
        for gate, value in zip(gates.sigmoid().unbind(1), values.unbind(1), strict=True):
            state = torch.lerp(state, value, gate)
            states.append(state)
        return torch.stack(states, 1)


def get_inputs():
    return [torch.randn(16, 32, 512), torch.randn(16, 32, 512)]


def get_init_inputs():
    return []
