"""The C++ template kernels."""

from gpu_runner.compiler.backends.cpp.templates import attention, convolution, heads, matmul

EMITTERS = matmul.EMITTERS | heads.EMITTERS | attention.EMITTERS | convolution.EMITTERS
