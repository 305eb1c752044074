"""Traces PyTorch operators and calls the trace."""
import torch
import torch.nn as nn


traced = torch.jit.trace(lambda gate, up: torch.nn.functional.silu(gate) * up, (torch.ones(2), torch.ones(2)))


class ModelNew(nn.Module):
    def forward(self, gate, up):
        return traced(gate, up)
