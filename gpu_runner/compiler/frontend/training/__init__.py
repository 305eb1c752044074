"""Turns the joint graph that AOTAutograd traces into a forward and a backward graph.

`decompositions` says which operators the joint graph has. `partitioning` rewrites it where the two halves must agree on
something, such as dropout's masks, and `saving` chooses what the forward graph keeps for the backward one. Each half
is then compiled like any other graph.
"""
