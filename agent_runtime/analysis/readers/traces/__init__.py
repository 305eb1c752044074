"""Turns a trace's events into kernels and a timeline."""
