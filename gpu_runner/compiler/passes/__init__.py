"""Rewrites the graph, and fuses lazy tensors into loop nests."""
