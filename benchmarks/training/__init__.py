"""Whole training steps with AdamW, beside eager and Inductor."""
