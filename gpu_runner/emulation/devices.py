"""What a kernel's Python asks of the device, answered for one that is absent."""

import contextlib
import sys
import types
from typing import Any

import torch

from gpu_runner.emulation.base import Hardware

PROCESSORS = 5
"""With so few, a persistent kernel goes round its loop even on a small problem."""


def pretend(hardware: Hardware) -> None:
    target = hardware.target
    major, minor = target.capability or (9, 4)
    properties = types.SimpleNamespace(
        name=target.product,
        major=major,
        minor=minor,
        multi_processor_count=PROCESSORS,
        vector_core_num=PROCESSORS,
        cube_core_num=PROCESSORS,
        warp_size=target.warp,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block_optin=target.shared_bytes,
    )
    stream = types.SimpleNamespace(cuda_stream=0, npu_stream=0, synchronize=lambda: None)

    def side_stream(*_: Any, **__: Any) -> None:
        hardware.give_up("it uses a second stream, and the order of its work cannot be emulated")

    answers = {
        "synchronize": lambda device=None: None,
        "set_device": lambda device: None,
        "device": contextlib.nullcontext,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: stream,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_name": lambda device=None: target.product,
        "Stream": side_stream,
    }
    vars(torch.cuda).update(answers)
    torch.Tensor.get_device = lambda _: 0  # type: ignore[method-assign,assignment]
    if target.device == "npu":
        npu = types.SimpleNamespace(**answers, is_available=lambda: True)
        vars(sys.modules.setdefault("torch_npu", types.ModuleType("torch_npu"))).update(npu=npu)
        vars(torch).update(npu=npu)
