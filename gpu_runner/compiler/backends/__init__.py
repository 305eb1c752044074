"""Prints loop nests as C++ or Triton, and assembles kernel.py around them."""
