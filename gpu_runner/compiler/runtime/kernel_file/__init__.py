"""The parts of kernel.py around its kernels: a failed build, the fallback's warning, pickling and `wrap`."""
