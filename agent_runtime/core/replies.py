"""Parses an LLM's reply, allowing for the ways in which LLMs stray from a format."""

import re

from agent_runtime.errors import FusewrightError

_FENCE = re.compile(
    r"^([ \t]*)(`{3,}|~{3,})[ \t]*([\w+#-]*)[^\n`]*\n(.*?)^[ \t]*\2[`~]*[ \t]*$", re.MULTILINE | re.DOTALL
)


class BadReplyError(FusewrightError):
    """The LLM answered, but not with what was asked for. The text says how, in words fit to send back to it."""


def nonempty(reply: str) -> str:
    if not (text := reply.strip()):
        raise BadReplyError("the reply was empty")
    return text


def code_defining(name: str, reply: str) -> str | None:
    """Returns the last fenced block that defines the class; or the whole reply, if that is bare code."""
    defines = re.compile(rf"^class {name}\b", re.MULTILINE)
    reply = reply.replace("\r\n", "\n")
    blocks = [re.sub(f"(?m)^{indent}", "", body) for indent, _, _, body in _FENCE.findall(reply)]
    is_bare = not blocks and re.match(r"\s*(import|from|class|#|\"\"\")", reply)
    return next((block for block in reversed([reply] if is_bare else blocks) if defines.search(block)), None)


def prose(reply: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", _FENCE.sub("", reply)).strip()


def sections(reply: str, *labels: str) -> list[tuple[str, str]]:
    """Returns the text after each `LABEL:` that starts a line, whatever Markdown or numbering it was given."""
    opening = rf"(?im)^[ \t>#*_-]*(?:\d+[.)][ \t*_]*)?({'|'.join(labels)})(?:[ \t]*\d+)?[*_]*[ \t]*(?::[*_]*|\.?[*_]*$)"
    _, *parts = re.split(opening, reply)
    return [(label.upper(), text.strip()) for label, text in zip(parts[::2], parts[1::2], strict=True)]


def clipped(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 3].rpartition(" ")[0] + "..."
