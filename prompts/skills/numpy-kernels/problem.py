import numpy as np


class Model:
    def __init__(self):
        self.gain = np.ones(45, np.float32)

    def __call__(self, x):
        return np.tanh(x * self.gain)


def get_inputs():
    return [np.random.randn(6, 45).astype(np.float32)]
