"""Exports one layer of a model as a problem, with the binding that puts its kernel back."""
