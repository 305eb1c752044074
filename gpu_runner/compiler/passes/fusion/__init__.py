"""The parts of fusion: where tensors are stored, which ones it pays to store, and which share a nest."""
