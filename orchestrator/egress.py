"""The agents' only way out: tinyproxy, allowing the configured hosts. `python -m orchestrator.egress`."""

import os
import re
from pathlib import Path

from agent_runtime.errors import InputError
from agent_runtime.process import serve
from orchestrator.settings import ServerSettings

PORT = 8888


def allowed_patterns(hosts: str) -> list[str]:
    """Returns tinyproxy's filter for a list of names, `*.names` and URLs. Any port of an allowed host is allowed."""
    patterns = []
    for entry in filter(None, re.split(r"[\s,]+", hosts.strip().lower())):
        if not (found := re.fullmatch(r"(?:https?://)?(\*\.)?([a-z0-9_.-]+)(?::\d+)?(?:/.*)?", entry)):
            raise InputError(f"FUSEWRIGHT_EGRESS: {entry!r} is not a host name")
        patterns.append(f"^{'.+[.]' if found[1] else ''}{found[2].replace('.', '[.]')}$")
    return patterns


def main() -> None:
    allowed, settings = Path("/workspace/allowed"), Path("/workspace/tinyproxy.conf")
    patterns = allowed_patterns(ServerSettings.read().egress)
    # The last pattern matches nothing; it is there because tinyproxy treats an empty filter as none.
    allowed.write_text("".join(f"{pattern}\n" for pattern in [*patterns, "^/$"]))
    settings.write_text(
        f"Port {PORT}\nTimeout 900\nMaxClients 100\nLogLevel Notice\n"
        f'Filter "{allowed}"\nFilterType ere\nFilterDefaultDeny Yes\n'
    )
    os.execvp("tinyproxy", ["tinyproxy", "-d", "-c", str(settings)])


if __name__ == "__main__":
    serve(main)
