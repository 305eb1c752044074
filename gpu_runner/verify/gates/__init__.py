"""Deterministic checks on a kernel. Each returns a result; none can be overruled."""
