"""The analysis agents."""
