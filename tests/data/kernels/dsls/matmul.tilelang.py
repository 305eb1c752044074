import tilelang
import tilelang.language as T
import torch


@tilelang.jit
def matmul(m, k, n, side=64, depth=32, stages=2):
    @T.prim_func
    def main(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), c: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, side), T.ceildiv(m, side), threads=128) as (across, down):
            left = T.alloc_shared((side, depth), "float16")
            right = T.alloc_shared((depth, side), "float16")
            total = T.alloc_fragment((side, side), "float32")
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
                T.copy(a[down * side, step * depth], left)
                T.copy(b[step * depth, across * side], right)
                T.gemm(left, right, total)
            for i, j in T.Parallel(side, side):
                c[down * side + i, across * side + j] = T.max(total[i, j], 0)

    return main


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        matmul(m, k, n)(a, b, c)
        return c
