"""Sends each token to its two best experts, and sums what each expert is sent."""
import torch
import torch.nn as nn


class Model(nn.Module):
    def forward(self, scores, tokens):
        experts = scores.topk(2).indices.flatten()
        return tokens.new_zeros(scores.shape[1], tokens.shape[1]).index_add(0, experts, tokens.repeat_interleave(2, 0))


def get_inputs():
    return [torch.randn(40, 8), torch.randn(40, 24)]
