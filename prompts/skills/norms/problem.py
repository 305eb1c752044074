import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(77)

    def forward(self, x):
        return self.norm(x)


def get_inputs():
    return [torch.randn(6, 77)]
