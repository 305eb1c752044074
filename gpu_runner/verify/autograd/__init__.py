"""Calls a model in the ways that autograd allows besides one forward and one backward pass."""
