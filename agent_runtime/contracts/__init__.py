"""Frozen, JSON-safe values that cross process boundaries."""
