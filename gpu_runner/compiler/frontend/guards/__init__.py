"""Finds what `forward` depends on besides its tensors, and prints it as conditions that a kernel checks."""
