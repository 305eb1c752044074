"""Cross-entropy in which every third label is ignored."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=-100)


def get_inputs():
    return [torch.randn(9, 33), torch.randint(33, (9,)).index_fill(0, torch.arange(1, 9, 3), -100)]
