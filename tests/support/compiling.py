"""The flags of generated kernels, and a quicker way to compile hundreds of them."""

import fcntl
import shutil
import subprocess

FLAGS = ["-std=c++17", "-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-Wno-psabi"]


def precompile_intrinsics(folder):
    """Reading immintrin.h is half of a small kernel's compilation. With `folder` in CPATH, GCC loads this instead.

    It builds the same library either way, and ignores a header that was compiled with other flags.
    """
    import torch

    march = {"AVX512": "skylake-avx512", "AVX2": "haswell"}.get(torch.backends.cpu.get_cpu_capability())
    if not (march and shutil.which("g++")):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # One worker builds it for all.
        if not (folder / "immintrin.h").exists():
            (header := folder / "precompiled.h").write_text("#include <immintrin.h>\n")
            command = ["g++", f"-march={march}", *FLAGS, "-fPIC", header, "-o", folder / "immintrin.h.gch"]
            subprocess.run(command, check=True)
            # GCC looks for a second inclusion beside the first.
            (folder / "immintrin.h").write_text("#include_next <immintrin.h>\n")
