import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def softmax(width, block=4):
    rows, padded = T.dynamic("rows"), 1 << (width - 1).bit_length()

    @T.prim_func
    def main(x: T.Tensor((rows, width), "float32"), out: T.Tensor((rows, width), "float32")):
        with T.Kernel(T.ceildiv(rows, block), threads=128) as first:
            v = T.alloc_fragment((block, padded), "float32")
            peak = T.alloc_fragment((block,), "float32")
            total = T.alloc_fragment((block,), "float32")
            for i, j in T.Parallel(block, padded):
                v[i, j] = T.if_then_else(j < width, x[first * block + i, j], -T.infinity("float32"))
            T.reduce_max(v, peak, dim=1)
            for i, j in T.Parallel(block, padded):
                v[i, j] = T.exp(v[i, j] - peak[i])
            T.reduce_sum(v, total, dim=1)
            for i, j in T.Parallel(block, padded):
                out[first * block + i, j] = v[i, j] / total[i]

    return main


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return softmax(x.shape[1])(x)
