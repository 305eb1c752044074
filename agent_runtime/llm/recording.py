"""Records a run's LLM calls as one file for each step, and replays them with no provider."""

from pathlib import Path
from urllib.parse import quote

from pydantic import ValidationError

from agent_runtime.contracts.base import Contract, explain
from agent_runtime.contracts.conversation import Reply, Request
from agent_runtime.errors import InputError, ProviderError
from agent_runtime.files import write_whole
from agent_runtime.text import utf8_text


class Recorded(Contract):
    version: int = 1
    request: Request | None = None
    """The request is kept for people to read. Replaying does not look at it."""
    reply: Reply


def record(folder: str, request: Request, reply: Reply) -> None:
    try:
        write_at_once(_path(folder, request), Recorded(request=request, reply=reply).model_dump_json(indent=1))
    except OSError as error:
        raise InputError(f"cannot record in {folder}: {error.strerror}") from None


def replay(folder: str, request: Request) -> Reply:
    path = _path(folder, request)
    try:
        recorded = Recorded.model_validate_json(utf8_text(path.read_bytes(), path))
    except OSError:
        raise ProviderError(f"the recording in {folder} has no reply for step {request.step}") from None
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {explain(error)}") from None
    if recorded.version > 1:
        raise InputError(f"{path} has format version {recorded.version}; upgrade Fusewright to open it")
    return recorded.reply


def _path(folder: str, request: Request) -> Path:
    return Path(folder).expanduser() / f"{file_stem(request.step)}.json"


def file_stem(step: str) -> str:
    return quote(step, safe="")


def write_at_once(path: Path, text: str) -> None:
    """Whoever watches the folder never sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path.parent, {path.name: text})
