"""Agents that a team defines for itself, in a card or in Python."""
