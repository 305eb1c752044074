import numpy as np

rows, width = 300, 517


class Model:
    def __init__(self, width):
        self.weight = np.ones(width, np.float32)
        self.eps = 1e-6

    def __call__(self, x):
        h = x.astype(np.float32)
        return h / np.sqrt((h * h).mean(-1, keepdims=True) + self.eps) * self.weight


def get_inputs():
    return [np.random.randn(rows, width).astype(np.float32)]


def get_init_inputs():
    return [width]
