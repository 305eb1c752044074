import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(45))

    def forward(self, x):
        return torch.nn.functional.silu(x * self.gain)


def get_inputs():
    return [torch.randn(6, 45)]
