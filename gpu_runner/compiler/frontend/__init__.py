"""From a module to a `Graph`, through torch.export."""
