"""Sliding windows: pooling and depthwise convolution."""

from gpu_runner.compiler.lowering.ops.windows import depthwise, pools

OPS = depthwise.OPS | pools.OPS
