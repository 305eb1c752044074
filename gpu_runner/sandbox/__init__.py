"""Confined child processes, and the wire that carries tensors to and from them."""
