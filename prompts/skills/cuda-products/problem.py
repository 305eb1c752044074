import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(40, 72)

    def forward(self, x):
        return self.linear(x).relu()


def get_inputs():
    return [torch.randn(70, 40)]
