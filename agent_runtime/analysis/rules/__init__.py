"""Pure functions from a digest and the tables in `prompts/knowledge` to findings."""
