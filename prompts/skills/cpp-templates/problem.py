import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(48, 37)

    def forward(self, x):
        return torch.nn.functional.silu(self.linear(x))


def get_inputs():
    return [torch.randn(10, 48)]
