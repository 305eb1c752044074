"""The LLM settings and secrets that agents in containers get from the deploy folder.

The settings hold the spending caps, so a file that cannot be used never counts as no file.
"""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from agent_runtime.errors import InputError
from agent_runtime.llm.settings import PROJECT_FILE, USER_FILE_TEXT, LlmSettings, load_settings
from agent_runtime.text import utf8_text
from orchestrator.settings import environment_with

SECRETS_FILE, FLEET_FILE = "agents.env", "fleet.yaml"
FOLDERS = Path("/folders")
"""Where the volume is mounted that holds the agents' side of the user's folders."""
FOLDER_FAULTS = FOLDERS / "faults"
MOST_BYTES = 100_000
"""A file is passed on in an environment variable, and Linux takes none above 128 KiB."""


class AgentSettings:
    """Follows the files, so that saving one rolls the agents. The last good text of each stays in force."""

    def __init__(self, folder: Path, variables: Mapping[str, str]) -> None:
        """`variables` are the providers' keys and the others that choose LLMs."""
        self.folder, self.variables = folder, dict(variables)
        self.for_own_agents: dict[str, str] = {}
        self._llm_settings: str | None = None

    @property
    def for_agents(self) -> dict[str, str]:
        return self.variables | ({USER_FILE_TEXT: self._llm_settings} if self._llm_settings else {})

    @property
    def uses_folders(self) -> bool:
        return any(value.startswith(f"{FOLDERS}/") for value in self.variables.values())

    def follow(self) -> list[str]:
        """Returns a fault for each file that is not in force."""
        faults = []
        for read in (self._read_llm_settings, self._read_secrets):
            try:
                read()
            except InputError as error:
                faults.append(str(error))
        return faults

    def _read_llm_settings(self) -> None:
        path = self.folder / PROJECT_FILE
        if (text := _text_of(path)) == self._llm_settings:
            return
        # An editor empties or moves a file before it writes it, and a folder can lose its mount.
        if self._llm_settings and not text:
            raise InputError(f"{path} is now empty or missing, so its last settings stay; write [models] to clear them")
        if not text and not (self.folder / FLEET_FILE).exists():
            raise InputError(f"{self.folder} has no {FLEET_FILE} and no {PROJECT_FILE}; check FUSEWRIGHT_DEPLOY")
        try:
            with environment_with(self.variables | {USER_FILE_TEXT: text}):
                _check_folders(load_settings())
        except InputError as error:
            # It takes the text for the user's own file, and names that.
            cause = re.sub(r"^\S+config\.toml( cannot be read)?: ", "", str(error))
            raise InputError(f"{path}: {cause}" if text else cause) from None
        self._llm_settings = text

    def _read_secrets(self) -> None:
        path, found = self.folder / SECRETS_FILE, {}
        for line in parse_stream(io.StringIO(_text_of(path))):  # Unlike `dotenv_values`, it reports a bad line.
            if line.key and line.value is not None:
                found[line.key] = line.value
            elif line.key or line.error:
                text = line.original.string  # It starts with any blank lines before it.
                number = line.original.line + text.removesuffix(text.lstrip()).count("\n")
                raise InputError(f"{path}, line {number}: write NAME=VALUE on one line, and close any quote")
        self.for_own_agents = found


def _check_folders(settings: LlmSettings) -> None:
    """The file cannot have a folder mounted, so a relay that it named would wait where nobody can answer."""
    named = [("RECORD", settings.record), ("REPLAY", settings.replay)]
    named += [("RELAY", settings.providers[name].folder) for name in settings.ladder]
    named += [("SKILLS", folder) for folder in settings.skills]
    for variable, folder in named:
        if folder and not (Path(folder).is_relative_to(FOLDERS) or Path(folder).is_dir()):
            raise InputError(f"the containers have no folder {folder}; name yours in FUSEWRIGHT_{variable} instead")


def _text_of(path: Path) -> str:
    """Returns the file's text, which is empty if the file is missing or blank."""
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
    if "\0" in (text := utf8_text(data, path)):
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text if text.strip() else ""
