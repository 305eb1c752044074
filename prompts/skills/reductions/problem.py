import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x.mean(0)


def get_inputs():
    return [torch.randn(140, 275)]
