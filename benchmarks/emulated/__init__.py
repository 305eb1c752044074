"""Triton with no GPU: a scorecard of our kernels beside Inductor's for an H100, and a check of their values."""
