"""The commands that make, judge and analyse kernels on this machine."""
