import torch
import torch_npu
import triton
import triton.language as tl


@triton.jit
def softmax(x, out, rows, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        v = tl.load(x + row * width + columns, columns < width, other=float("-inf"))
        e = tl.exp(v - tl.max(v, 0))
        tl.store(out + row * width + columns, e / tl.sum(e, 0), mask=columns < width)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        cores = triton.runtime.driver.active.utils.get_device_properties(torch_npu.npu.current_device())
        out = torch.empty(rows, width, device="npu")
        softmax[(cores["num_vectorcore"],)](x, out, rows, width, BLOCK=triton.next_power_of_2(width))
        return out
