"""Optimises whole models, which run in the caller's process as the caller's own trusted code."""
