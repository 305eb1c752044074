"""Serve the operations and the agents as MCP tools, with or without a running stack."""

import argparse
import contextlib
import importlib.util

from agent_runtime.errors import UndecidedError
from fusewright.terminal import Terminal
from fusewright.transport import add_url

DEFAULT_PORT = 8471


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--allow-run", action="store_true", help="offer the tools that run submitted code or spend money")
    add("--allow-write", action="store_true", help="offer the tools that change the fleet or cancel work")
    add("--http", action="store_true", help="listen on loopback, with a token, in place of stdio")
    add("--port", type=int, default=DEFAULT_PORT, metavar="N", help=f"for --http (default {DEFAULT_PORT}; 0 picks one)")
    add("--local", action="store_true", help="work in this process even if a stack is up")
    add_url(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    if not importlib.util.find_spec("mcp"):
        raise UndecidedError("not installed: mcp; install Fusewright with its [mcp] extra")
    from fusewright.mcp.server import serve_http, serve_stdio
    from fusewright.mcp.tools import Toolset

    allowed = [access for access, on in (("read", True), ("run", args.allow_run), ("write", args.allow_write)) if on]
    terminal.settle()
    with contextlib.closing(Toolset(allowed, args.url, args.local)) as tools:
        if args.http:
            serve_http(tools, args.port, terminal)
        else:
            serve_stdio(tools)
    return 0
