"""The C++ template kernels."""

from gpu_runner.compiler.backends.cpp.templates import attention, convolution, matmul

EMITTERS = matmul.EMITTERS | attention.EMITTERS | convolution.EMITTERS
