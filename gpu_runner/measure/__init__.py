"""Clocks, benchmarks and the roofline."""
