"""Packs a whole model's export."""
