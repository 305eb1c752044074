"""One client for each protocol that an LLM can be reached by."""
