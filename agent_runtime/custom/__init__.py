"""Custom agents, which users define in a card or in Python."""
