"""Races the torch.compile back end against PyTorch and the inference engines, on public models."""
