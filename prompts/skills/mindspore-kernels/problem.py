import mindspore
from mindspore import nn, ops


class Model(nn.Cell):
    def __init__(self):
        super().__init__()
        self.gain = mindspore.Parameter(ops.ones(45, mindspore.float32))

    def construct(self, x):
        return ops.tanh(x * self.gain)


def get_inputs():
    return [ops.randn(6, 45)]
