"""How an agent talks to an LLM: prompts, the tool loop and the meter."""
