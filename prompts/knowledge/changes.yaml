# What can be done about a finding. `assumes` is what its predicted gain rests on.
fuse:
  title: Fuse the kernels that run back to back
  how: Give the module to `fusewright optimize`, or to torch.compile, so that intermediates stay in registers.
  assumes: each chain feeds itself, and takes as long as its longest kernel
fused_attention:
  title: Use fused attention
  how: Call `F.scaled_dot_product_attention`, so that the scores never reach memory.
  assumes: only the two products' time remains
graphs:
  title: Launch from a graph
  how: Capture the step in a CUDA or HIP graph, as `torch.compile(mode="reduce-overhead")` does, or use a larger batch.
  assumes: the GPU never waits for a launch
fewer_calls:
  title: Make fewer, larger calls
  how: Batch the work, or compile the module into one kernel with `fusewright optimize` or torch.compile.
  assumes: the time between operators, and in views and allocations, goes
feed:
  title: Shorten the host's pauses
  how: Load data in workers and ahead of time, and move logging, allocation and Python work out of the step.
  assumes: the long gaps go
avoid_syncs:
  title: Stop waiting for the device inside the step
  how: Keep `.item()`, `.cpu()` and shape-dependent branches out of it, so that the host can run ahead.
  assumes: the launches after each wait were queued in time
tune_product:
  title: Bring the products closer to the peak
  how: Pad sizes to multiples of 16, merge small products into one, or autotune them (`mode="max-autotune"`).
  assumes: they reach 80% of the roofline
tune_streaming:
  title: Bring the kernels closer to the memory's bandwidth
  how: Make operands contiguous, load 16 bytes a thread, and give each launch enough work to fill the device.
  assumes: they reach 80% of the roofline
fewer_bytes:
  title: Move fewer bytes
  how: Store weights and activations in a 16-bit type, or raise the batch size so that each weight is used more.
  assumes: half the bytes take half the time; results change, so check them
lower_precision:
  title: Run the products on matrix units
  how: Use bfloat16 autocast, or on a GPU allow TF32. In a kernel of your own, use `tl.dot`, WMMA or MFMA.
  assumes: the hardware has such units, and they double the rate; results change, so check them
single_precision:
  title: Keep the arithmetic in float32
  how: Write literals as `1.0f`, and call `expf` and `sqrtf`.
  assumes: the float64 units stop being the busiest; results change, so check them
more_blocks:
  title: Give the launch more blocks
  how: Use smaller tiles, split a long reduction, or batch several calls.
  assumes: the idle multiprocessors take their share
occupancy:
  title: Raise the occupancy
  how: Use fewer registers (`__launch_bounds__`, smaller tiles), less shared memory, or another block size.
  assumes: more warps hide latency until compute or memory is 60% busy
spills:
  title: Stop the registers from spilling
  how: Use smaller tiles, unroll less, index arrays by constants, or lift a cap on registers.
  assumes: nothing; no counter gives the time that spills take
coalesce:
  title: Coalesce the global accesses
  how: Have neighbouring threads touch neighbouring addresses, with a structure of arrays or a transpose in shared memory.
  assumes: time falls with the sectors that are fetched
reuse:
  title: Reuse data while it is in cache
  how: Tile the loops, or order the blocks so that neighbours share operands.
  assumes: each operand comes from memory once
pad_shared:
  title: Remove the bank conflicts
  how: Pad each row of the shared array by one element, or swizzle its index.
  assumes: time falls with the replayed accesses, until the next limit
pin:
  title: Copy from pinned memory, or keep the data on the device
  how: Use `pin_memory=True` with `non_blocking=True`, and move what does not change once.
  assumes: pinned copies take half the time
resident:
  title: Keep the data resident on the device
  how: Prefetch managed memory, or allocate on the device and copy explicitly.
  assumes: no page is migrated during the step
reuse_buffers:
  title: Reuse large buffers
  how: Write in place or with `out=`, or preload tcmalloc or jemalloc. On a GPU, leave the caching allocator on.
  assumes: the calls that allocate go
overlap:
  title: Overlap communication with compute
  how: Start collectives asynchronously, tune the bucket size, and balance the ranks so that none waits for another.
  assumes: all of it is hidden behind kernels
larger_messages:
  title: Use the links better
  how: Send fewer, larger messages, and check with NCCL_DEBUG=INFO that the fast links are in use.
  assumes: the bus reaches 80% of the links' peak
cool:
  title: Cool the GPU
  how: Check its airflow, fans and inlet temperature, and do not trust timings taken meanwhile.
  assumes: kernels speed up with the clock
power:
  title: Raise the power limit
  how: Use `nvidia-smi -pl` or `amd-smi set --power-cap` if the board allows; for steady timings, lock the clock lower.
  assumes: kernels speed up with the clock
pragma:
  title: Try a loop pragma
  how: Add it to one loop at a time, and keep it only if `fusewright verify --against` shows a gain.
  assumes: nothing; it may as well be slower
