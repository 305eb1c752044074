"""Tools for users' own agents: the built-in sets, typed functions and MCP servers."""
