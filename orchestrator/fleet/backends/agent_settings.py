"""The model settings and secrets that agents in containers get from the deploy folder.

The settings hold the spending caps, so a file that cannot be used never counts as no file.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.llm.settings import PROJECT_FILE, USER_FILE_TEXT, load_settings
from agent_runtime.text import decoded
from orchestrator.settings import environment_with

SECRETS_FILE, FLEET_FILE = "agents.env", "fleet.yaml"
MOST_BYTES = 100_000
"""Linux takes no environment variable above 128 KiB."""
_ASSIGNMENT = re.compile(r"""(?:export\s+)?(\w+)\s*=\s*(?:(["'])(.*?)\2|(?!["'])(.*?))(?:\s+#.*)?""")


class AgentSettings:
    """Follows the files, so that saving one rolls the agents. The last good text of each stays in force."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        """`variables` are the providers' keys and the others that choose models."""
        self.folder, self.variables = folder, dict(variables)
        self.for_own_agents: dict[str, str] = {}
        self._models: str | None = None

    @property
    def for_agents(self) -> dict[str, str]:
        return self.variables | ({USER_FILE_TEXT: self._models} if self._models else {})

    def follow(self) -> list[str]:
        """Returns a fault for each file that is not in force."""
        faults = []
        for read in (self._read_models, self._read_secrets):
            try:
                read()
            except InputError as error:
                faults.append(str(error))
        return faults

    def _read_models(self) -> None:
        path = self.folder / PROJECT_FILE
        if (text := _text_of(path)) == self._models:
            return
        # An editor empties or moves a file before it writes it, and a folder can lose its mount.
        if self._models and not text:
            raise InputError(f"{path} is now empty or missing, so its last settings stay; write [models] to clear them")
        if not text and not (self.folder / FLEET_FILE).exists():
            raise InputError(f"{self.folder} has no {FLEET_FILE} and no {PROJECT_FILE}; check FUSEWRIGHT_DEPLOY")
        try:
            with environment_with(self.variables | {USER_FILE_TEXT: text}):
                load_settings()
        except InputError as error:
            # It takes the text for the user's own file, and names that.
            cause = re.sub(r"^\S+config\.toml( cannot be read)?: ", "", str(error))
            raise InputError(f"{path}: {cause}" if text else cause) from None
        self._models = text

    def _read_secrets(self) -> None:
        path, found = self.folder / SECRETS_FILE, {}
        for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", _text_of(path))), 1):
            if assignment := _ASSIGNMENT.fullmatch(line):
                found[assignment[1]] = assignment[3] or assignment[4] or ""
            elif line and not line.startswith("#"):
                raise InputError(f"{path}, line {number}: write NAME=VALUE on one line, and close any quote")
        self.for_own_agents = found


def _text_of(path: Path) -> str:
    """Empty if there is no such file, or if it is blank."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"cannot read {path}: it links to a file that the container does not have") from None
        return ""
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MOST_BYTES:
        raise InputError(f"{path} is over the limit of 100 kB")
    if "\0" in (text := decoded(data, "replace")):
        raise InputError(f"{path} is not UTF-8 text")
    return text if text.strip() else ""
