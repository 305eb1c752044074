"""What every long-running process needs: its secrets, its Redis URL, logging, signals and exit codes."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlencode

from agent_runtime.errors import FusewrightError, InputError
from agent_runtime.text import indented, one_line, utf8_text

REDIS_URL, REDIS_CA = "FUSEWRIGHT_REDIS_URL", "FUSEWRIGHT_REDIS_CA_FILE"
REDIS_FOLDER = "FUSEWRIGHT_REDIS_FOLDER"
CALLERS = "FUSEWRIGHT_CALLERS"
CALLERS_META = "fusewright/callers"


def home() -> Path:
    if given := os.environ.get("FUSEWRIGHT_HOME"):
        return Path(given).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser() / "fusewright"


def callers_of_this_process() -> list[str]:
    """Returns the agents that it was started by, outermost first."""
    return os.environ.get(CALLERS, "").replace(",", " ").split()


def act_as(agent: str) -> None:
    """Records the agent in the environment, so that the programs it starts know not to call it back."""
    os.environ[CALLERS] = ",".join([*callers_of_this_process(), agent])


def take_secret(name: str) -> str | None:
    """Reads a secret and removes its variable, so that no child inherits it."""
    secret = read_secret(name)
    os.environ.pop(name, None)
    return secret


def read_secret(name: str) -> str | None:
    """Reads a secret from the variable, or from the file that `<name>_FILE` names."""
    if value := os.environ.get(name, "").strip():
        return value
    if not (path := os.environ.get(f"{name}_FILE")):
        return None
    try:
        return utf8_text(Path(path).read_bytes(), f"{name}_FILE: {path}").strip()
    except OSError as error:
        raise InputError(f"{name}_FILE: cannot read {path}: {error.strerror}") from None


def needed_secret(name: str) -> str:
    if not (secret := read_secret(name)):
        raise InputError(f"{name} is not set")
    return secret


def redis_url() -> str:
    if url := take_secret(REDIS_URL):
        return trusting(url, os.environ.get(REDIS_CA))
    raise InputError(f"{REDIS_URL} is not set")


def redis_folder() -> Path | None:
    """Returns where Redis keeps its data, if this process can see that disk."""
    return Path(folder) if (folder := os.environ.get(REDIS_FOLDER)) else None


def trusting(url: str, ca_file: str | Path | None) -> str:
    """Adds to a Redis URL the file of certificates to verify the server with."""
    if not (ca_file and url.lower().startswith("rediss:")):
        return url
    return f"{url}{'&' if '?' in url else '?'}{urlencode({'ssl_ca_certs': str(ca_file)}, safe='/')}"


def show_life() -> None:
    """Touches the file whose age a supervisor's probe reads."""
    if path := os.environ.get("FUSEWRIGHT_PULSE_FILE"):
        with contextlib.suppress(OSError):
            Path(path).touch()


def on_stop(action: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: action())


class LogFormatter(logging.Formatter):
    """Keeps users' text, such as a file's name, from forging log lines: each record starts exactly one line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return indented(super().format(record))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def serve(main: Callable[[], None]) -> NoReturn:
    """Runs a service and exits. The reconciler shows the last line logged as the cause of a crash."""
    log_to_stderr()
    threading.excepthook = lambda failed: logging.error("a thread failed", exc_info=failed.exc_value)
    try:
        main()
    except FusewrightError as error:
        print(one_line(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception:
        logging.exception("failed")
        sys.exit(1)
    sys.exit(0)
