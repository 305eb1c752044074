"""Whole models. They live in the caller's process, as the caller's own trusted code."""
