"""Writes files so that neither a crash nor a reader ever finds half of one."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path


def write_whole(folder: Path, texts: Mapping[str, str]) -> None:
    """No file is replaced until all of them are on disk."""
    staged = {name: folder / f".{name}.{secrets.token_hex(4)}" for name in texts}
    try:
        for name, path in staged.items():
            with path.open("xb") as file:
                file.write(texts[name].encode())
                file.flush()
                os.fsync(file.fileno())
        for name, path in staged.items():
            path.replace(folder / name)
    finally:
        for path in staged.values():
            path.unlink(missing_ok=True)
