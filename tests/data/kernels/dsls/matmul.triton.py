import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"SIDE": 32, "DEPTH": 16}), triton.Config({"SIDE": 64, "DEPTH": 32})], key=["m"])
@triton.jit
def matmul(a, b, c, m, k, n, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    columns = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for start in range(0, k, DEPTH):
        steps = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows * k + steps[None, :], (rows < m) & (steps[None, :] < k), other=0)
        right = tl.load(b + steps[:, None] * n + columns, (steps[:, None] < k) & (columns < n), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + columns, tl.maximum(total, 0), (rows < m) & (columns < n))


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        matmul[lambda tile: (triton.cdiv(m, tile["SIDE"]), triton.cdiv(n, tile["SIDE"]))](a, b, c, m, k, n)
        return c
