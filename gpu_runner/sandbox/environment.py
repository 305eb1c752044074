"""Chooses the environment variables that a child process inherits."""

import os
import re

from gpu_runner.settings import Variables

_FOR_TOOLCHAINS = re.compile(
    r"PATH|HOME|USER|LANG|TZ|TMPDIR|CC|CXX|CPATH|MAX_JOBS|SDKROOT|VIRTUAL_ENV|CONDA_PREFIX|\w*(LIBRARY|INCLUDE)_PATH"
    r"|(LC|OMP|MKL|OPENBLAS|ONEDNN|ATEN|CUDA|CUBLAS|CUDNN|NVIDIA|HIP|ROCM|ROCR|HSA|TORCH|PYTORCH|TRITON)_\w+|PYTHON\w+"
    r"|(ASCEND|NVCC|MS)_\w+"
)
# Binding threads would leave every child on the one core that its parent was bound to.
_NEVER = re.compile(r".*(KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL).*|OMP_(PROC_BIND|PLACES)|TRITON_(INTERPRET|\w+_DIR)")


def child_environment(own_python: bool = True) -> dict[str, str]:
    """Returns only what toolchains read, and the names in FUSEWRIGHT_PASS_ENV: any other variable may be a secret."""
    asked = Variables.read().pass_env.replace(",", " ").split()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in asked or (_FOR_TOOLCHAINS.fullmatch(name) and not _NEVER.fullmatch(name))
        if own_python or name not in ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
    }
    return inherited | {
        "USER": os.environ.get("USER", "fusewright"),
        "FUSEWRIGHT_STRICT": "1",
        # Asking CUDA itself whether it is there would make it unusable in every forked child.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
