"""The built-in tools. A set is a module with `TOOLS`, and a card grants it by the module's name."""

import functools
import importlib
from dataclasses import replace
from typing import Any

from agent_runtime.core.tool import RUNNER_JOBS, Tool

SETS = ("files", "git", "http", "search", "memory", "team", "kernels", "code")


@functools.cache
def built_in_tools() -> dict[str, Tool[Any, Any]]:
    """Returns every built-in tool. The sets are imported only now, since most commands have no use for them."""
    grouped = {name: importlib.import_module(f"{__name__}.{name}").TOOLS for name in SETS}
    grouped["runner"] = RUNNER_JOBS.values()
    return {tool.name: replace(tool, group=group, file="") for group, tools in grouped.items() for tool in tools}
