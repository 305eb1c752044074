import torch


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return (q @ k.mT / 32**0.5).softmax(-1) @ v


def get_inputs():
    return [torch.randn(3, 1, 32), torch.randn(3, 75, 32), torch.randn(3, 75, 32)]
