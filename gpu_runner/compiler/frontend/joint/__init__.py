"""Adds a backward pass to an exported module, for a kernel.py that trains.

`inputs` says which tensors need gradients, `tracing` has AOTAutograd trace and partition the joint graph, and `halves`
encodes the two graphs. `training/` has the rewrites and the partitioner, which the torch.compile back end shares.
"""
