"""The flags of generated kernels, and a quicker way to compile hundreds of them."""

import shutil
import subprocess

FLAGS = ["-std=c++17", "-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-Wno-psabi"]


def precompile_intrinsics(folder):
    """Reading immintrin.h is half of a small kernel's compilation. With `folder` in CPATH, GCC loads this instead.

    It builds the same library either way, and ignores a header that was compiled with other flags.
    """
    import torch

    march = {"AVX512": "skylake-avx512", "AVX2": "haswell"}.get(torch.backends.cpu.get_cpu_capability())
    if march and shutil.which("g++"):
        command = ["g++", f"-march={march}", *FLAGS, "-fPIC", "-x", "c++-header", "-", "-o", folder / "immintrin.h.gch"]
        subprocess.run(command, input="#include <immintrin.h>\n", text=True, check=False)
