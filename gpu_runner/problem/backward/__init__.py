"""Makes a forward and a backward pass look like one call, so that every gate can judge gradients."""
