"""Calling LLMs: providers and the fallback between them, prices, the meter and recordings."""
