"""Runs git for an agent, with no hooks, no prompts, and no repository but the one that was named."""

import base64
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from agent_runtime.core.context import Context
from agent_runtime.errors import ToolError
from agent_runtime.process import needed_secret
from agent_runtime.text import without_passwords
from agent_runtime.tools.workspace import Workspace

MOST_OUTPUT_BYTES = 1_000_000
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.quotePath": "false",
    "color.ui": "never",
    "submodule.recurse": "false",
    "push.followTags": "false",
    # A folder of ordinary files, which an agent can write, must not be taken for a repository with a config.
    "safe.bareRepository": "explicit",
}
_ENVIRONMENT = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_ALLOW_PROTOCOL": "file:http:https:ssh",
    "GIT_EDITOR": "true",
    "LC_ALL": "C",
}
_KEPT = ("GIT_SSH", "GIT_SSL", "GIT_ASKPASS", "GIT_AUTHOR", "GIT_COMMITTER", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM")


class Repository:
    def __init__(self, context: Context, folder: str, exists: bool = True) -> None:
        self.context, self.workspace = context, Workspace(context)
        self.folder, self.exists = self.workspace.path(folder, writing=not exists), exists
        if exists and not (self.folder / ".git").exists():
            inside = ", ".join(sorted(path.parent.name for path in self.workspace.root.glob("*/.git")))
            hint = f"; try {inside}" if inside else ""
            raise ToolError(f"{folder[:200]!r} is not the top of a git repository{hint}")

    def paths(self, given: list[str]) -> list[str]:
        """Checks the paths, and returns them after the `--` that ends git's options."""
        found = [self.workspace.path(str(self.folder / path), follows=False) for path in given]
        if stray := next((path for path in found if not path.is_relative_to(self.folder)), None):
            raise ToolError(f"{stray.relative_to(self.workspace.root)} is outside the repository")
        return ["--", *(str(path.relative_to(self.folder)) for path in found)]

    def spare_settings(self, *difference: str) -> None:
        """Refuses if `git diff` of these, which is what is about to change, touches an agent's definition."""
        inside = [str(p.relative_to(self.folder)) for p in self.workspace.settings if p.is_relative_to(self.folder)]
        if inside and (names := self.run("diff", "--name-only", "--no-renames", *difference, "--", *inside)):
            raise ToolError(f"that would change {names.splitlines()[0]}, which defines agents or their settings")

    def tried(self, *words: str) -> str | None:
        with contextlib.suppress(ToolError):
            return self.run(*words)
        return None

    def recording(self, *words: str, text: str = "") -> str:
        """Runs a command that makes a commit. If git knows no author, the agent is the author."""
        name = self.context.card.name
        fallback = {"user.name": name, "user.email": f"{name}@fusewright.invalid"}
        return self.run(*words, text=text, settings={k: v for k, v in fallback.items() if not self.tried("config", k)})

    def run(self, *words: str, text: str = "", settings: dict[str, str] | None = None) -> str:
        if not shutil.which("git"):
            raise ToolError("git is not installed here")
        place = [f"--git-dir={self.folder / '.git'}", f"--work-tree={self.folder}"] if self.exists else []
        with self.workspace.lock, tempfile.TemporaryFile() as said, tempfile.TemporaryFile() as given:
            given.write(text.encode())
            given.seek(0)
            with subprocess.Popen(
                ["git", "--no-pager", *place, *words],
                cwd=self.folder if self.exists else self.workspace.root,
                env=self._environment(settings or {}),
                stdin=given,
                stdout=said,
                stderr=said,
                start_new_session=True,
            ) as process:
                status = self._waited(process, words[0])
            said.seek(0)
            output = said.read(MOST_OUTPUT_BYTES).decode(errors="replace").rstrip()
        output = output if words[0] == "diff" else without_passwords(output)
        if status:
            raise ToolError(f"git {words[0]} failed: {output[-2000:]}")
        return output

    def _waited(self, process: "subprocess.Popen[bytes]", command: str) -> int:
        deadline = time.monotonic() + (limit_s := self.context.card.git.timeout_s)
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(0.1)
                self.context.heartbeat()
            raise ToolError(f"git {command} did not end within {limit_s:g} s")
        except BaseException:
            for number in (signal.SIGTERM, signal.SIGKILL):  # The first lets it remove its lock files.
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(2)
            raise

    def _environment(self, extra: dict[str, str]) -> dict[str, str]:
        """Passes git its settings as variables, so that a token is not in the list of processes."""
        granted, settings = self.context.card.git, _SETTINGS | extra
        if granted.token_variable:
            login = base64.b64encode(f"x-access-token:{needed_secret(granted.token_variable)}".encode()).decode()
            remotes = (remote.rstrip("*") for remote in granted.remotes if remote.startswith("http"))
            settings |= {f"http.{remote}.extraHeader": f"Authorization: Basic {login}" for remote in remotes}
        own = {
            name: value for name, value in os.environ.items() if not name.startswith("GIT_") or name.startswith(_KEPT)
        }
        own |= _ENVIRONMENT | {"GIT_CONFIG_COUNT": str(len(settings))}
        own["GIT_CEILING_DIRECTORIES"] = str(Path(self.workspace.root).parent)
        for k, (key, value) in enumerate(settings.items()):
            own |= {f"GIT_CONFIG_KEY_{k}": key, f"GIT_CONFIG_VALUE_{k}": value}
        return own
