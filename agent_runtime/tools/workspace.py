"""The one folder that an agent's file and git tools can touch."""

import os
import threading
from collections import defaultdict
from pathlib import Path

from agent_runtime.core.context import Context
from agent_runtime.errors import InputError, ToolError
from agent_runtime.files import write_whole
from agent_runtime.llm.settings import PROJECT_FILE
from agent_runtime.process import home

_locks = defaultdict[Path, threading.RLock](threading.RLock)


class Workspace:
    def __init__(self, context: Context) -> None:
        card = context.card
        self.root = (
            Path(card.workspace).expanduser() if card.workspace else home() / "workspaces" / card.name
        ).resolve()
        for protected, what in ((Path("~").expanduser(), "your home folder"), (home(), "Fusewright's own data")):
            if protected.resolve().is_relative_to(self.root):
                raise InputError(f"{card.file}: workspace: {self.root} holds {what}; choose a folder of its own")
        try:
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{card.file}: workspace: cannot use {self.root}: {error.strerror}") from None
        self.lock = _locks[self.root]
        """This is held from a path's check to its use, since a checkout in between could put a link in its way."""
        defined = Path(card.file).resolve()
        # An agent that could write to these could change what it is allowed to do.
        self.settings = [
            defined,
            *(p.resolve() for p in (Path("agents"), Path(PROJECT_FILE), *context.dependencies.guarded)),
        ]

    def path(self, given: str, *, writing: bool = False, follows: bool = True) -> Path:
        """Resolves and checks a path. If `follows` is off, a final link means the link itself."""
        if "\0" in given:
            raise ToolError("a path cannot hold a null character")
        path = self.root / given
        is_whole = follows or path.name in ("", "..")
        found = Path(os.path.realpath(path)) if is_whole else Path(os.path.realpath(path.parent), path.name)
        # At a loop of links, `realpath` stops following and only tidies the rest, which may leave a link in it.
        settled = found if is_whole else found.parent
        if not found.is_relative_to(self.root) or Path(os.path.realpath(settled)) != settled:
            raise ToolError(f"{given[:200]!r} is outside the workspace")
        if ".git" in (part.lower() for part in found.relative_to(self.root).parts):
            raise ToolError(f"{given[:200]!r} is git's own; use the git tools")
        if writing and (found.name == PROJECT_FILE or any(map(found.is_relative_to, self.settings))):
            raise ToolError(f"{given[:200]!r} defines agents or their settings, so no agent may change it")
        return found

    def write(self, given: str, text: str) -> None:
        """Writes a file whole, or not at all."""
        with self.lock:
            if (path := self.path(given, writing=True)).is_dir():
                raise ToolError(f"{given[:200]!r} is a folder")
            mode = path.stat().st_mode if path.exists() else None
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path.parent, {path.name: text})
            if mode is not None:
                path.chmod(mode)
