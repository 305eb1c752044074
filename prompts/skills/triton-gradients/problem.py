import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(37))

    def forward(self, x):
        return x * x * self.gain


def get_inputs():
    return [torch.randn(6, 37)]
