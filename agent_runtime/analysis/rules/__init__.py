"""Pure functions that turn a digest and the tables in `prompts/knowledge` into findings."""
