import torch
import triton
import triton.language as tl


@triton.jit
def softmax(x, out, width, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.arange(0, BLOCK)
    v = tl.load(x + start + columns, columns < width, other=float("-inf"))
    e = tl.exp(v - tl.max(v, 0))
    tl.store(out + start + columns, e / tl.sum(e, 0), mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        assert x.is_cuda
        rows, width = x.shape
        out = torch.empty_like(x)
        softmax[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
        return out
