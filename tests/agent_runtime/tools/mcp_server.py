"""An MCP server on the official SDK: over stdio, or with a port over HTTP."""

import os
import sys

from mcp.server import MCPServer

server = MCPServer("sums")


@server.tool(name="add-up")
def add_up(numbers: list[int]) -> int:
    """Adds them."""
    return sum(numbers)


@server.tool()
def environment(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def fail(fatally: bool) -> str:
    if fatally:
        os._exit(1)
    raise ValueError("as asked")


if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
