import torch

m, k, n = 70, 83, 52
dtype = "float32"


class Model(torch.nn.Module):
    def forward(self, a, b):
        return (a @ b).relu()


def get_inputs():
    return [torch.randn(m, k, dtype=getattr(torch, dtype)), torch.randn(k, n, dtype=getattr(torch, dtype))]
