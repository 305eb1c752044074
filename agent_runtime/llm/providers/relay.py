"""A folder in place of an LLM: each request is a file, and a person or a coding agent writes the reply beside it."""

import re
import time
from pathlib import Path

from agent_runtime.contracts.conversation import Reply, Request
from agent_runtime.contracts.problem import sha256
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import OnText
from agent_runtime.llm.providers.relay_format import is_same_question, page, read_reply
from agent_runtime.llm.recording import file_stem, write_at_once
from agent_runtime.llm.settings import Provider
from agent_runtime.text import utf8_text

POLL_S, SETTLE_S = 0.1, 0.5
REQUEST, REPLY = ".request.md", ".reply.md"


class Relay:
    def __init__(self, name: str, provider: Provider) -> None:
        self.folder = Path(provider.folder or "").expanduser()

    def default_llm(self) -> str:
        return "relay"

    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        stem, deadline = _stem(request), time.monotonic() + timeout_s
        try:
            answer = put_request(self.folder / f"{stem}{REQUEST}", page(request, f"{stem}{REPLY}"))
            while not (text := _settled_text(answer)):
                on_text("")
                if time.monotonic() > deadline:
                    raise CallError("no reply", f"nobody wrote {answer} within {timeout_s:g} s")
                time.sleep(POLL_S)
        except OSError as error:
            raise CallError("bad request", f"the relay's folder cannot be used: {error}") from None
        return read_reply(text, request)


def put_request(path: Path, question: str) -> Path:
    """Returns the reply's path. A resumed run takes a waiting reply, and one to another question is set aside."""
    stem = path.name.removesuffix(REQUEST)
    answer = path.with_name(f"{stem}{REPLY}")
    if answer.exists() and not is_same_question(_earlier_question(path), question):
        answer.replace(path.with_name(f"{stem}.{time.time_ns()}.old.md"))
    write_at_once(path, question)
    return answer


def _stem(request: Request) -> str:
    """Two runs of one problem have the same steps, so the run's id comes first. A resumed run keeps its id."""
    if not request.run:
        return file_stem(request.step)
    is_plain = re.fullmatch(r"\w[\w.-]{0,63}", request.run, re.ASCII)  # A message's sender may have chosen it.
    return f"{request.run if is_plain else sha256(request.run)[:16]}.{file_stem(request.step)}"


def _earlier_question(path: Path) -> str:
    return path.read_bytes().decode(errors="replace") if path.exists() else ""


def _settled_text(path: Path) -> str:
    """Returns the file's text once it has stopped changing, as it may be written in pieces."""
    try:
        before = path.read_bytes()
        time.sleep(SETTLE_S)
        return utf8_text(before, path).replace("\r\n", "\n").strip() if path.read_bytes() == before else ""
    except FileNotFoundError:
        return ""
