import torch

rows, width = 37, 1003


class Model(torch.nn.Module):
    def forward(self, x):
        return (x * x).sum(-1)


def get_inputs():
    return [torch.randn(rows, width)]
