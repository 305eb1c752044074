# Fact sheets. A machine gets that of its device, then that of its target. Figures are typical of the family; the
# prompt adds the threads, the caches and the floor that were found on the machine itself.
cpu:
  - A cache line is 64 bytes. Unit-stride streams are prefetched; a new 4 kB page restarts the prefetcher.
  - An ordinary store reads its line first, so writing a large output costs twice its size. A streaming store does not, but leaves nothing in cache.
  - Rows whose stride is a multiple of 4 kB share cache sets, so more than about 8 of them at once evict each other.
  - A mispredicted branch costs 15 to 20 cycles. On random data, branch-free code usually wins.
  - Opening an OpenMP region costs 1 to 5 us, a ctypes call 2 us, and `torch.empty` or any other PyTorch call 1 to 3 us.
  - A scalar `expf`, `logf` or `tanhf` costs 15 to 40 cycles an element; the vector helpers cost 1 to 3.
  - PyTorch's matrix product reaches 80 to 90% of peak on large square shapes, and far less when a dimension is under about 32 or the batch is many tiny matrices.
avx2:
  - 16 vector registers of 8 floats. There are no mask registers; `fw::load` and `fw::store` handle a partial vector.
  - Two fused multiply-adds a cycle with a latency of 4 or 5, so peak needs 8 to 10 independent accumulators. 6 x 16 and 4 x 24 are the usual register tiles.
  - Two vector loads and one store a cycle. A vector division or square root issues every 4 to 6 cycles.
  - Shuffles within a 128-bit half are cheap; across halves they have a latency of 3 to 8. A gather is no faster than 8 scalar loads.
  - Integer min and max exist for 32 bits and not for 64. float16 converts in one instruction, and bfloat16 by a shift.
avx512:
  - 32 vector registers of 16 floats, and 8 mask registers, so tails cost almost nothing.
  - One or two fused multiply-adds a cycle with a latency of 4. 12 x 32 and 6 x 64 are the usual register tiles.
  - There are full-width permutes, compress-stores, and 64-bit integer min and max. An unaligned vector always crosses a cache line.
neon:
  - 32 vector registers of 4 floats, and no masked loads or gathers. Do not use x86 intrinsics.
  - Two to four fused multiply-adds a cycle with a latency of 4, and a multiply by one lane needs no broadcast. 8 x 12 is the usual register tile.
cuda:
  - A warp is 32 threads, and loads coalesce when it reads 128 consecutive bytes. 16 bytes a thread is the most efficient.
  - A multiprocessor has 65,536 32-bit registers, at most 255 for a thread, and holds up to 2,048 threads.
  - A launch costs 2 to 5 us. Fill the device with a few programs for each multiprocessor; split a long reduction if the rows are few.
  - Tensor cores need `tl.dot` on blocks of at least 16. They run float32 as TF32, which is allowed only if the task says so.
sm_80:
  - "A100: 108 multiprocessors, up to 164 kB of shared memory each, a 40 MB L2, and 1.6 to 2.0 TB/s."
  - 19.5 TFLOP/s in float32; on tensor cores 156 in TF32 and 312 in float16 or bfloat16.
sm_90:
  - "H100 SXM: 132 multiprocessors, up to 228 kB of shared memory each, a 50 MB L2, and 3.35 TB/s (4.8 on an H200)."
  - 67 TFLOP/s in float32; on tensor cores 495 in TF32 and 989 in float16 or bfloat16.
