"""Replaces `torch.cuda` and `torch.npu`, to answer a kernel's questions about a device that is absent."""

import contextlib
import sys
import types
from typing import Any

import torch

from gpu_runner.toolchains.emulation.base import Hardware


class _Properties:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware, target = hardware, hardware.target
        self.name, self.warp_size, self.L2_cache_size = target.product, target.warp, target.l2_bytes
        self.major, self.minor = target.capability or (9, 4)
        self.max_threads_per_multi_processor, self.regs_per_multiprocessor = target.resident_threads, 65536
        self.shared_memory_per_block, self.shared_memory_per_block_optin = 48 << 10, target.shared_bytes

    def __getattr__(self, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in ("multi_processor_count", "vector_core_num", "cube_core_num"):
            self._hardware.give_up(f"it asks for the device's {name}, which is not known here")
        return max(self._hardware.processors // (2 if name.startswith("cube") else 1), 1)


def pretend(hardware: Hardware) -> None:
    target, properties = hardware.target, _Properties(hardware)
    stream = types.SimpleNamespace(cuda_stream=0, npu_stream=0, synchronize=lambda: None)

    def side_stream(*_: Any, **__: Any) -> None:
        hardware.give_up("it uses a second stream, and the order of its work cannot be emulated")

    answers = {
        "synchronize": lambda device=None: None,
        "set_device": lambda device: None,
        "device": contextlib.nullcontext,
        "device_of": contextlib.nullcontext,
        "_DeviceGuard": contextlib.nullcontext,
        "device_count": lambda: 1,
        "is_bf16_supported": lambda including_emulation=True: True,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: stream,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_name": lambda device=None: target.product,
        "Stream": side_stream,
        "_lazy_init": lambda: hardware.give_up("it opens the GPU in a way that cannot be turned into the CPU"),
    }
    vars(torch.cuda).update(answers)
    torch.Tensor.get_device = lambda _: 0  # type: ignore[method-assign,assignment]
    if target.device == "npu":
        npu = types.SimpleNamespace(**answers, is_available=lambda: True)
        vars(sys.modules.setdefault("torch_npu", types.ModuleType("torch_npu"))).update(npu=npu)
        vars(torch).update(npu=npu)
