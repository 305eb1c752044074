# Fact sheets. A machine gets that of its family, then that of its target. Figures are typical of the family; the
# prompt adds the threads, the caches and the floor that were found on the machine itself.
# A fact with `for` is given only if an operator of the graph has a name that fits that pattern.
operators:
  matmuls: 'mm$|mv$|matmul|linear$|convolution|attention|dot|cross_entropy'
  maths: 'exp(?!and)|log(?!ical)|tan|sin|cos|erf|sigmoid|softmax|softplus|gelu|silu|glu|^[sc]?elu|mish|attention|cross_entropy'
  selection: 'sort|topk|median|kthvalue|argm|cumm|unique|nonzero|searchsorted|bucketize|masked_select'
cpu:
  - An ordinary store reads its line first, so writing a large output costs twice its size. A streaming store does not, but leaves nothing in cache.
  - Rows whose stride is a multiple of 4 kB share cache sets, so more than about 8 of them at once evict each other.
  - for: selection
    fact: A mispredicted branch costs 15 to 20 cycles, and comparisons of random data mispredict often.
  - Opening an OpenMP region costs 1 to 5 us, a ctypes call 2 us, and `torch.empty` or any other PyTorch call 1 to 3 us.
  - for: maths
    fact: A scalar `expf`, `logf` or `tanhf` costs 15 to 40 cycles an element; the vector helpers cost 1 to 3.
  - for: matmuls
    fact: PyTorch's matrix product reaches 80 to 90% of peak on large square shapes, and far less when a dimension is under about 32 or the batch is many tiny matrices.
avx2:
  - 16 vector registers of 8 floats. There are no mask registers; `fw::load` and `fw::store` handle a partial vector.
  - Two fused multiply-adds a cycle with a latency of 4 or 5, so peak needs 8 to 10 independent accumulators.
  - for: matmuls
    fact: 6 x 16 and 4 x 24 are the usual register tiles of a matmul.
  - Two vector loads and one store a cycle. A vector division or square root issues every 4 to 6 cycles.
  - Shuffles within a 128-bit half are cheap; across halves they have a latency of 3 to 8. A gather is no faster than 8 scalar loads.
  - Integer min and max exist for 32 bits and not for 64. float16 converts in one instruction, and bfloat16 by a shift.
avx512:
  - 32 vector registers of 16 floats, and 8 mask registers, so tails cost almost nothing.
  - One or two fused multiply-adds a cycle with a latency of 4.
  - for: matmuls
    fact: 12 x 32 and 6 x 64 are the usual register tiles of a matmul.
  - There are full-width permutes, compress-stores, and 64-bit integer min and max. An unaligned vector always crosses a cache line.
neon:
  - 32 vector registers of 4 floats, and no masked loads or gathers. Do not use x86 intrinsics.
  - Two to four fused multiply-adds a cycle with a latency of 4, and a multiply by one lane needs no broadcast.
  - for: matmuls
    fact: 8 x 12 is the usual register tile of a matmul.
cuda:
  - The widest load is 16 bytes a thread.
  - A multiprocessor has 65,536 32-bit registers, at most 255 for a thread. It holds up to 2,048 threads, unless the next lines say less.
  - A launch costs 2 to 5 us.
  - for: matmuls
    fact: Tensor cores work on blocks of at least 16. They run float32 as TF32, which is allowed only if the task says so.
sm_80:
  - "A100: 108 multiprocessors, up to 164 kB of shared memory each, a 40 MB L2, and 1.6 to 2.0 TB/s."
  - 19.5 TFLOP/s in float32; on tensor cores 156 in TF32 and 312 in float16 or bfloat16.
sm_90:
  - "H100 SXM: 132 multiprocessors, up to 228 kB of shared memory each, a 50 MB L2, and 3.35 TB/s (4.8 on an H200)."
  - 67 TFLOP/s in float32; on tensor cores 495 in TF32 and 989 in float16 or bfloat16.
sm_86:
  - "A10 and RTX 30: up to 99 kB of shared memory for a block, 1,536 threads on a multiprocessor, a 6 MB L2, and 0.6 to 1 TB/s."
sm_89:
  - "L40S and RTX 40: up to 99 kB of shared memory for a block, 1,536 threads on a multiprocessor, an L2 of 48 to 96 MB, and 0.3 to 1 TB/s."
sm_100:
  - "B200: 148 multiprocessors, up to 227 kB of shared memory for a block, a 126 MB L2, and 8 TB/s."
  - 75 TFLOP/s in float32; on tensor cores 1,125 in TF32, 2,250 in float16 or bfloat16, and 4,500 in FP8.
  - for: matmuls
    fact: There is no wgmma. The tensor cores accumulate in tensor memory, 512 columns of 128 floats on each multiprocessor, so a tile of 128 x 256 takes half.
sm_120:
  - "RTX 5090: 170 multiprocessors, up to 99 kB of shared memory for a block, 1,536 threads on a multiprocessor, a 96 MB L2, and 1.8 TB/s."
  - for: matmuls
    fact: There is no wgmma and no tensor memory, so tiles that suit an H100 or a B200 do not fit. Use those of an RTX 4090.
rocm:
  - A wavefront is 64 threads, so a block of 1,024 is 16 warps, and that is the most. 16 bytes a thread is the most efficient load.
  - A block has at most 64 kB of shared memory (LDS), so a product takes 2 stages, and smaller tiles than on NVIDIA's GPUs.
  - A thread has up to 512 vector registers, but above 128 fewer than four wavefronts fit on a SIMD.
  - for: matmuls
    fact: Matrix cores work on blocks of at least 16, and take float32 at full precision.
gfx942:
  - "MI300X: 304 compute units on 8 dies, a 4 MB L2 on each die, a 256 MB Infinity Cache, and 5.3 TB/s. Filling it takes over 1,000 programs."
  - 163 TFLOP/s in float32; on matrix cores 654 in TF32 and 1,307 in float16 or bfloat16. Successive programs go to different dies.
npu:
  - There are no threads. A core runs one program, which copies tiles from global memory into an on-chip buffer, computes on whole vectors there, and copies them back.
  - Launch about one program for each core, and loop over tiles inside it. A launch has at most 65,535 programs.
  - Copies should be contiguous and a multiple of 32 bytes; 512 is the most efficient. Strided and gathered accesses become scalar code.
  - There is no float64, and comparisons of 64-bit integers are scalar. Compute half types in float32.
ascend910b:
  - "Ascend 910B: 20 or 24 cube cores for products, and twice as many vector cores, each handling 256 bytes an instruction."
  - A vector core's unified buffer has 192 kB, for every live tile and temporary; double buffering halves that. A cube core has 512 kB of L1, 64 kB for each factor and 128 kB for the result.
  - By model, 0.8 to 1.6 TB/s, and about 280 to 380 TFLOP/s in float16.
