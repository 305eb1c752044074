import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(48))

    def forward(self, x):
        return (x * self.gain).relu()


def get_inputs():
    return [torch.randn(6, 48)]
