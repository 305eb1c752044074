"""Captures a PyTorch module as a `Graph`, through torch.export."""
