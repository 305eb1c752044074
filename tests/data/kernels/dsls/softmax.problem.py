import torch

rows, width = 19, 781


class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)


def get_inputs():
    return [torch.randn(rows, width)]
