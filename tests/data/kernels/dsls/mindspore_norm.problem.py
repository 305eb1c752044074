import mindspore as ms
import numpy as np
from mindspore import nn, ops

rows, width = 300, 517


class Model(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.weight = ms.Parameter(ops.ones(width, ms.float32))

    def construct(self, x):
        h = x.astype(ms.float32)
        return h * ops.rsqrt((h * h).mean(-1, keep_dims=True) + 1e-6) * self.weight


def get_inputs():
    return [ms.Tensor(np.random.randn(rows, width), ms.float32)]


def get_init_inputs():
    return [width]
