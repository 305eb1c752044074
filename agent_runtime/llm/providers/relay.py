"""A folder in place of an LLM: each request is a file, and a person or a coding agent writes the reply beside it."""

import json
import re
import time
from pathlib import Path

from agent_runtime.contracts.conversation import Message, Reply, Request, ToolCall
from agent_runtime.llm.providers.failures import CallError
from agent_runtime.llm.providers.provider import OnText
from agent_runtime.llm.recording import file_stem, write_at_once
from agent_runtime.llm.settings import Provider
from agent_runtime.text import utf8_text

POLL_S, SETTLE_S = 0.1, 0.5
_CALL = re.compile(r"^```tool[ \t]+(\S+)[ \t]*\n(.*?)^```[ \t]*$", re.MULTILINE | re.DOTALL)
_HOW_TO_CALL = "To call one, end your reply with a block like this, and you will be sent its result:"


class Relay:
    def __init__(self, name: str, provider: Provider) -> None:
        self.folder = Path(provider.folder or "").expanduser()

    def default_llm(self) -> str:
        return "relay"

    def complete(self, request: Request, llm: str, timeout_s: float, on_text: OnText) -> Reply:
        stem, deadline = file_stem(request.step), time.monotonic() + timeout_s
        asked, answer = (self.folder / f"{stem}.{kind}.md" for kind in ("request", "reply"))
        page = _page(request, answer.name)
        try:
            # A resumed run takes the reply that is waiting. One to a different question is set aside.
            if answer.exists() and not (asked.exists() and asked.read_bytes() == page.encode()):
                answer.replace(answer.with_name(f"{stem}.{time.time_ns()}.old.md"))
            write_at_once(asked, page)
            while not (text := _settled_text(answer)):
                on_text("")
                if time.monotonic() > deadline:
                    raise CallError("no reply", f"nobody wrote {answer} within {timeout_s:g} s")
                time.sleep(POLL_S)
        except OSError as error:
            raise CallError("bad request", f"the relay's folder cannot be used: {error}") from None
        calls = [
            ToolCall(id=f"{stem}-{k}", name=m[1], arguments=m[2].strip()) for k, m in enumerate(_CALL.finditer(text))
        ]
        return Reply(text=_CALL.sub("", text).strip(), tool_calls=tuple(calls))


def _settled_text(path: Path) -> str:
    """Returns the file's text once it has stopped changing, as it may be written in pieces."""
    try:
        before = path.read_bytes()
        time.sleep(SETTLE_S)
        return utf8_text(before, path).replace("\r\n", "\n").strip() if path.read_bytes() == before else ""
    except FileNotFoundError:
        return ""


def _page(request: Request, answer: str) -> str:
    parts = [f"Write your reply, and nothing else, to `{answer}` in this folder.", f"# System\n\n{request.system}"]
    if request.tools:
        listed = [f"- `{t.name}`: {t.description} Takes {json.dumps(t.parameters)}" for t in request.tools]
        parts += ["# Tools", "\n".join(listed), _HOW_TO_CALL, '```tool NAME\n{"argument": "value"}\n```']
    return "\n\n".join([*parts, *map(_turn, request.messages)]) + "\n"


def _turn(message: Message) -> str:
    title = {"user": "User", "assistant": "You", "tool": "Tool error" if message.is_error else "Tool result"}
    calls = [f"```tool {call.name}\n{call.arguments}\n```" for call in message.tool_calls]
    return "\n\n".join(filter(None, [f"# {title[message.role]}", message.text, *calls]))
