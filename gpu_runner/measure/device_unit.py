"""Tells one accelerator from another, however `CUDA_VISIBLE_DEVICES` numbers them."""

import torch


def unit_of(device: torch.device) -> str:
    """Returns the device's UUID, which names its lease, or an empty string if it has none."""
    if device.type not in ("cuda", "npu"):
        return ""
    return str(getattr(torch.get_device_module(device).get_device_properties(device.index), "uuid", ""))
