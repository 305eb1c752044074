"""The one place where the orchestrator reads its environment."""

import os
from pathlib import Path


def runs_folder() -> Path:
    if home := os.environ.get("FUSEWRIGHT_HOME"):
        return Path(home).expanduser() / "runs"
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "fusewright" / "runs"
