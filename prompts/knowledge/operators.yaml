# What kind of work a name stands for. Each entry is a list of regular expressions, and the first kind that fits wins.

# PyTorch's operators, matched whole, without `aten::`, `_foreach_`, or underscores at either end. One that does the
# work itself takes the time of the operators that it calls; `overhead` and unknown ones keep only their own.
operators:
  gemm:
    - (add|badd|addb|b|int_|scaled_|grouped_|scaled_grouped_)?mm|addmm_activation|(add)?mv|v?dot|weight_int\dpack_mm.*
    - mkldnn_(linear|rnn_layer).*|(cudnn|miopen)_rnn.*|(mkl|mkldnn|onednn|quantized)::.*linear(?!_prepack).*
  convolution:
    - convolution(_backward)?|(cudnn|miopen|mkldnn|nnpack_spatial)_\w*convolution\w*|slow_conv\w+|conv_depthwise\w+
    - (mkldnn|onednn|quantized)::.*conv(?!.*prepack).*
  attention:
    - scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*|(flash|efficient)_attention_(forward|backward)
  normalization:
    - (native|cudnn|miopen|fused)_(layer|group|batch|rms)_norm\w*|batch_norm_with_update
    - (log_|safe_|masked_)?softmax(_backward_data)?|cum(sum|prod|max|min)
  reduction:
    - (nan)?(sum|mean)|prod|a?(max|min)|aminmax|arg(max|min)|(std|var)(_mean)?|(linalg_vector_)?norm|all|any|logsumexp
    - (adaptive_)?(max|avg)_pool\dd\w*|(nll_loss(2d)?_(forward|backward)|mse_loss\w*)|count_nonzero|equal
  copy:
    - copy|cat|fill|zero|flip|roll|constant_pad_nd|(reflection|replication)_pad\w+|tri[lu]|arange
    - embedding(_bag|_dense_backward)?|index(_select|_put|_put_impl|_add|_copy)?|gather|scatter(_add|_reduce)?|take
  elementwise:
    - r?sub|add|mul|div|true_divide|floor_divide|neg|abs|sign|sgn|pow|square|r?sqrt|reciprocal|remainder|fmod|lerp
    - exp(2|m1)?|log(2|10|1p)?|a?(sin|cos|tan)h?|atan2|erf(c|inv)?|floor|ceil|round|trunc|frac|addc(mul|div)
    - (relu6?|leaky_relu|prelu_kernel|[gsc]?elu|silu|mish|glu|sigmoid|log_sigmoid|softplus|tanh|threshold|hard\w+)(_backward|_forward)?
    - clamp(_min|_max)?|maximum|minimum|where|masked_fill|nan_to_num|eq|ne|lt|le|gt|ge|isnan|(logical|bitwise)_\w+
    - native_dropout\w*|upsample_\w+|fused_(adamw?|sgd)|triton_(poi|red|per)_.*|(graph_\d+_)?cpp_fused_.*
  overhead:
    - (new_)?(empty|zeros|ones|full)(_like|_strided)?|scalar_tensor|resize(_as)?|set|lift_fresh|detach|alias|record_stream
    - as_strided|(unsafe_)?view(_as\w*)?|reshape\w*|(un)?flatten|(un)?squeeze|expand(_as)?|broadcast_\w+|unfold|diagonal
    - t|numpy_T|mT|transpose|permute|movedim|select|slice|narrow|(unsafe_)?(split(_with_sizes)?|chunk)|unbind
    - resolve_(conj|neg)|result_type|item|local_scalar_dense|is_\w+|size|stride|has_compatible_shallow_copy_type
    - to|to_copy|type_as|contiguous|clone|stack|concat|pad|repeat|dropout|linear|matmul|einsum|conv(_transpose)?\dd
    - (layer|group|batch|instance|rms)_norm|batch_norm_impl_index|cross_entropy_loss|nll_loss(_nd)?
    - scaled_dot_product_attention(_math)?|autograd::engine::.*|\w+Backward\d|torch::autograd::.*|TorchDynamo Cache Lookup

# A GPU's kernels, searched for anywhere in the name, in any case. One that fits none takes its operator's kind.
kernels:
  collective: [nccl, rccl, msccl, '^gloo', 'all_?reduce', 'all_?gather', 'reduce_?scatter', 'all_?to_?all', cross_device_reduce]
  transfer: ['^memcpy (?!dtod)', '^memory_copy_(?!device_to_device)', 'unified memory', 'page.?(fault|migrat)']
  attention: [flash, fmha, 'attention(?!.*fused)', attn, sdpa]
  reduction: [splitkreduce, '^triton_(red|per)_']
  elementwise: ['^triton_poi_', 'elementwise_kernel(?!.*(copy|fill))', multi_tensor_apply]
  copy: [nchwtonhwc, nhwctonchw, '^mem(set|cpy|ory_copy)', rocclr_, elementwise_kernel]
  convolution: ['conv(?!ert)', fprop, dgrad, wgrad, winograd, igemm]
  gemm: [gemm, gemv, matmul, mat_mul, nvjet, cutlass, cublas, '^cijk_', xmma, wvsplitk, '^triton_(tem|mm|bmm)', marlin]
  normalization: [softmax, norm, 'bn_(fw|bw)', scan]
# Weaker signs, for when the operator is not known either.
kernels_by_hint:
  reduction: [reduc, pool, argmax]
  copy: [copy, transpose, gather, scatter, index, fill, embedding]
  elementwise: [elementwise, pointwise, saxpy, axpy, 'vec(tor)?_?add', triad, '[gr]elu', silu, dropout, rotary, rope]

# Names of kernels that run on matrix units, and of products that are known not to.
matrix_units: ['[sdhi](884|1688|16816|16832)', tensorop, wmma, gmma, 'tensor\d+x', nvjet, '_MI\d+x', mfma, xdl, flash, fmha, 'xmma(?!.*ffma)']
vector_units: ['[sd]gemm', simt, ffma, scudnn, gemv, naive]

# The host's calls into CUDA and HIP.
runtime:
  graph: [GraphLaunch]
  launch: [Launch]
  sync: [Synchronize, 'Memcpy(DtoH|HtoD|WithStream)?(_v\d+)?$']
  allocation: [Malloc, Free, MemAlloc, HostAlloc, MemCreate, MemMap, HostRegister]

# As traces spell them, with the bytes of an element.
dtypes:
  float32: {size: 4, names: [float, float32]}
  float64: {size: 8, names: [double, float64]}
  float16: {size: 2, names: [half, float16]}
  bfloat16: {size: 2, names: [bfloat16]}
  float8: {size: 1, names: [float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, float8_e5m2fnuz]}
  int64: {size: 8, names: [long int, long, __int64, long long]}
  int32: {size: 4, names: [int, unsigned int]}
  int16: {size: 2, names: [short int, short]}
  int8: {size: 1, names: [signed char, unsigned char, char, byte, qint8, quint8]}
  bool: {size: 1, names: [bool]}
  complex64: {size: 8, names: [complex<float>]}
  complex128: {size: 16, names: [complex<double>]}

# Bus bandwidth is the message's rate times `passes`, and for those that are `spread`, times (ranks - 1) / ranks.
collectives:
  all_?reduce: {passes: 2, spread: true}
  all_?gather|reduce_?scatter|all_?to_?all: {passes: 1, spread: true}
  '.': {passes: 1, spread: false}
