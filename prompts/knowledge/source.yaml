# What can be seen in a kernel's source, line by line, with comments removed.

# The first language whose sign appears. C++ or CUDA inside a Python file's strings counts.
languages:
  triton: '@triton\.(jit|autotune)'
  hip: 'hip/hip_runtime|hipLaunchKernelGGL'
  cuda: '__global__\s|__device__\s'
  cpp: '#\s*include\s*[<"]|extern\s+\\?"C|#\s*pragma\s+omp|\bfor\s*\((?:int|long|size_t|u?int\d+_t|auto|unsigned)\b'
  python: '(?m)^\s*(import|from)\s+(torch|numpy|tilelang|mindspore)\b'

marks:
  matrix_unit: 'wmma::|mma\.sync|wgmma|tl\.dot\(|T\.gemm\(|amdgcn_mfma|cute::gemm|cutlass::gemm'
  scalar_product: '\+=\s*\w+\[[^;=]*\]\s*\*\s*\w+\['
  strided_global: '\w\[\s*\(?\s*(threadIdx\.x|tid|tx)\s*\)?\s*\*\s*[A-Za-z_]'
  float64: '[*/+-]\s*\d+\.\d+(?![\dfFe])[^"]*;|\b(exp|log|sqrt|pow|tanh)\(\s*[^)]*\d\.\d+\)'
  register_cap: '__launch_bounds__|maxnreg'
  managed_memory: '(cuda|hip)MallocManaged|__managed__'
  host_sync: '(cuda|hip)(Device|Stream)Synchronize|torch\.cuda\.synchronize|\.item\(\)|\.cpu\(\)'
  softmax: '(?<!log_)softmax\('
  product: '\w\)?\s+@\s+\w|\b(matmul|bmm|einsum)\('
  fused_attention: 'scaled_dot_product_attention|flash_attn'

# The only loop pragmas that are ever suggested. None lets the compiler assume anything, so none can change a result;
# `ivdep`, `omp simd` and their like can, and are left out on purpose.
pragmas:
  cuda: {constant_loop: '#pragma unroll', loop: '#pragma unroll 4'}
  hip: {constant_loop: '#pragma clang loop unroll(full)', loop: '#pragma clang loop unroll_count(4)'}
  cpp: {constant_loop: '#pragma GCC unroll 16', loop: '#pragma GCC unroll 4'}
  triton: {constant_loop: 'tl.static_range(...)', loop: 'tl.range(..., loop_unroll_factor=2)'}
