"""The analysis agents' tools: pure functions from a digest and the tables in `prompts/knowledge` to findings."""
