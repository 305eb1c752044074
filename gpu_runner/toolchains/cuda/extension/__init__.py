"""Emulates an extension that `torch.utils.cpp_extension` would build: its host code runs as it is, on CPU tensors,
and is linked against a CUDA runtime whose launches go to the PTX emulator.

nvcc parses torch's headers three times for one file, which takes a minute. So a .cu file is first split by its text:
the C++ compiler builds the host side with precompiled headers, and nvcc sees only the device side. Whatever fails that
way is given to nvcc whole, and only then is a failure held against the kernel.
"""
