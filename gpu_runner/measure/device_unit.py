"""What tells one accelerator from another, however `CUDA_VISIBLE_DEVICES` numbers them."""

import torch


def unit_of(device: torch.device) -> str:
    """Part of the name of its lease. Empty for a device that has no such id."""
    if device.type not in ("cuda", "npu"):
        return ""
    return str(getattr(torch.get_device_module(device).get_device_properties(device.index), "uuid", ""))
