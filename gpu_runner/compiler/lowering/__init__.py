"""Lowers a graph of ATen operators to lazy tensors."""
