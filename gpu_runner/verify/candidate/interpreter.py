"""Notices what a kernel changes in the process around it: other modules' functions, and global settings."""

import gc
import os
import re
import signal
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from gpu_runner.problem.imports.importing import imported_file
from gpu_runner.problem.loading import is_user_file

_OURS = ("gpu_runner", "agent_runtime")
_PRIVATE_BUT_WATCHED = ("torch._C", "torch._tensor", "torch._VF", "torch.utils._pytree", "torch.utils._python_dispatch")
_TORCH_PARTS = re.compile(r"torch(\.(nn|cuda|backends|testing|autograd|linalg|special|functional|random|profiler)\b|$)")
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_ROUTINES = (*_FUNCTIONS, type, property, staticmethod, classmethod, types.ModuleType)
_SPEED_VARIABLES = re.compile("G?OMP_|MKL_|ATEN_|TORCHDYNAMO_|TORCH_COMPILE_|NVIDIA_TF32_|CUDA_LAUNCH_|LD_PRELOAD")
_HEAP_TYPE = 1 << 9
_ABSENT = object()


class Interpreter:
    def __init__(self) -> None:
        self._modules = {name: module for name, module in sys.modules.items() if module and _is_watched(name)}
        owners: dict[int, tuple[str, Any]] = {id(module): (name, module) for name, module in self._modules.items()}
        for module in self._modules.values():
            for value in vars(module).values():
                if isinstance(value, type) and value.__flags__ & _HEAP_TYPE and value.__module__ in self._modules:
                    owners[id(value)] = f"{value.__module__}.{value.__qualname__}", value
        self._members = [(name, owner, dict(vars(owner))) for name, owner in owners.values()]
        functions = (v for _, _, members in self._members for v in members.values() if type(v) is types.FunctionType)
        self._code = [(function, function.__code__) for function in functions]
        self._settings = _settings()

    def changes(self) -> Iterator[str]:
        for name, value in _settings().items():
            if value != self._settings[name]:
                yield f"changed {name}"
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module:
                yield f"replaced the module {name}"
        for name, owner, before in self._members:
            now = vars(owner)
            changed = [key for key, value in now.items() if before.get(key, _ABSENT) is not value]
            for key in (*changed, *(before.keys() - now.keys())):
                inherited = (vars(base)[key] for base in getattr(owner, "__mro__", ())[1:] if key in vars(base))
                old = before[key] if key in before else next(inherited, _ABSENT)
                if isinstance(old, _ROUTINES) and not _is_upkeep(name, now.get(key)):
                    yield f"replaced {name}.{key}"
        for function, code in self._code:
            if function.__code__ is not code:
                yield f"replaced the code of {function.__module__}.{function.__qualname__}"


def _is_watched(name: str) -> bool:
    package = name.partition(".")[0]
    if package == "torch":
        return bool(_TORCH_PARTS.match(name)) or name.startswith(_PRIVATE_BUT_WATCHED)
    return package in _OURS or name in ("numpy", "numpy.testing") or package in sys.stdlib_module_names


def _is_upkeep(owner: str, value: Any) -> bool:
    """Whether a replacement is an installed library's own patch of another, as some make when they are imported."""
    if not isinstance(value, types.FunctionType) or owner.startswith(_OURS) or is_user_file(value.__code__.co_filename):
        return False
    if imported_file(value.__code__.co_filename):
        return False
    writer = sys.modules.get(value.__globals__.get("__name__", ""))
    return getattr(writer, "__file__", None) == value.__code__.co_filename and not owner.startswith("time")


def _settings() -> dict[str, Any]:
    backends: Any = torch.backends
    hooks = torch.nn.modules.module
    tiny = torch.full([1 << 17], 1e-20, dtype=torch.float32, device="cpu")  # Enough for several threads to take part.
    rounded = torch.stack([tiny * tiny, tiny + 1, 1 - tiny]).view(torch.int32)
    return {
        "how the processor rounds, or whether it flushes tiny numbers to zero (linking with -ffast-math does that)": (
            rounded.amin(1).tolist(),
            rounded.amax(1).tolist(),
        ),
        "the number of threads": torch.get_num_threads(),
        "the cores that it may run on": os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
        "torch's default dtype": torch.get_default_dtype(),
        "torch's function or dispatch modes, or its default device": (
            torch._C._len_torch_function_stack(),
            torch._C._len_torch_dispatch_stack(),
        ),
        "autocast": [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        "the precision of products (--tf32 allows TF32 on both sides)": [
            *(b.fp32_precision for b in (backends, backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)),
            backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
            backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        ],
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.backends.cudnn.benchmark": backends.cudnn.benchmark,
        "torch.backends.cudnn.enabled": backends.cudnn.enabled,
        "torch.backends.mkldnn.enabled": backends.mkldnn.enabled,
        "torch's own operators": {
            k for k in torch.library._impls if k.startswith("aten/") and k.endswith(("/CPU", "/CUDA"))
        },
        "the hooks of every module": (len(hooks._global_forward_hooks), len(hooks._global_forward_pre_hooks)),
        "Python's tracing or profiling": (sys.gettrace(), sys.getprofile()),
        "the garbage collector": (gc.isenabled(), len(gc.callbacks)),
        "how often Python switches threads": sys.getswitchinterval(),
        "the standard streams": (sys.stdin, sys.stdout, sys.stderr),
        "signal handlers": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "variables that set PyTorch's speed": {k: v for k, v in os.environ.items() if _SPEED_VARIABLES.match(k)},
        "whether torch.compile is on": torch._dynamo.config.disable,
        "the working directory": os.getcwd(),
    }
