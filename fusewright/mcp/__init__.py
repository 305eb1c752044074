"""The MCP server: each operation and each agent as a tool."""
