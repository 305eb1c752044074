import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(45))

    def forward(self, x):
        return (x * self.gain).softmax(-1)


def get_inputs():
    return [torch.randn(6, 45)]
