"""Finds out which dropout masks a kernel draws, so that the reference can be given the same."""
