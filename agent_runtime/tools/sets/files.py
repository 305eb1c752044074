"""Tools that read and write files in the workspace."""

import os
from dataclasses import replace
from pathlib import Path

from pydantic import NonNegativeInt

from agent_runtime.core.context import Context
from agent_runtime.errors import ToolError
from agent_runtime.tools.functions import tool_of
from agent_runtime.tools.workspace import Workspace

MOST_BYTES, MOST_ENTRIES = 10_000_000, 1000


def read_file(context: Context, path: str, offset: NonNegativeInt = 0) -> str:
    """Returns a text file of the workspace.

    Args:
        offset: The character to start at, for a file that was too long to be shown whole.
    """
    workspace = Workspace(context)
    with workspace.lock:
        if not (found := workspace.path(path)).is_file():
            raise ToolError(f"there is no file {path[:200]!r}")
        with found.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ToolError(f"{path[:200]!r} is over the limit of 10 MB")
    if "\0" in (text := data.decode("utf-8-sig", "replace")):
        raise ToolError(f"{path[:200]!r} is not text in UTF-8")
    return text[offset:]


def write_file(context: Context, path: str, content: str) -> str:
    """Writes a text file in the workspace, in place of any that is there, and makes its folders."""
    if (size := len(content.encode())) > MOST_BYTES:
        raise ToolError("the content is over the limit of 10 MB")
    Workspace(context).write(path, content)
    return f"wrote {size:,} bytes to {path}"


def list_files(context: Context, path: str = ".", recursive: bool = False) -> list[str]:
    """Lists a folder of the workspace. Folders end in a slash."""
    workspace, names = Workspace(context), list[str]()
    with workspace.lock:
        if not (found := workspace.path(path)).is_dir():
            raise ToolError(f"there is no folder {path[:200]!r}")
        for folder, folders, files in os.walk(found):
            folders[:] = sorted(name for name in folders if name != ".git")
            here = Path(folder).relative_to(workspace.root)
            names += [*(f"{here / name}/" for name in folders), *(str(here / name) for name in files if name != ".git")]
            if not recursive or len(names) > MOST_ENTRIES:
                break
    return sorted(names)[:MOST_ENTRIES] + ([f"[cut at {MOST_ENTRIES:,} entries]"] if len(names) > MOST_ENTRIES else [])


def delete_file(context: Context, path: str) -> str:
    """Deletes a file, a link or an empty folder of the workspace."""
    workspace = Workspace(context)
    with workspace.lock:
        if (found := workspace.path(path, writing=True, follows=False)) == workspace.root:
            raise ToolError("the workspace itself cannot be deleted")
        if not os.path.lexists(found):
            raise ToolError(f"there is no file {path[:200]!r}")
        if found.is_dir() and not found.is_symlink():
            found.rmdir()
        else:
            found.unlink()
    return f"deleted {path}"


def file_exists(context: Context, path: str) -> bool:
    """Whether the workspace has a file or a folder there."""
    return Workspace(context).path(path).exists()


TOOLS = (
    *(tool_of(function, effect="read") for function in (read_file, list_files, file_exists)),
    tool_of(write_file, repeatable=True),
    replace(tool_of(delete_file), deletes=lambda arguments: True),
)
