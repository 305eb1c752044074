"""Live progress on stderr and results on stdout. Text from users is never read as markup."""

import io
import json
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from rich.console import Console, RenderableType
from rich.status import Status
from rich.text import Text

from agent_runtime.contracts.envelope import Envelope
from agent_runtime.text import UNPRINTABLE, shortened
from orchestrator.views.narration import gist

Progress = Callable[[str], None]
QUIET_S = 15
"""Long work is never silent for longer than this."""


def plain(text: str, style: str = "") -> Text:
    """Makes text safe to print. A problem's own error message could hold escape codes, or bytes that are not text."""
    return Text("\n".join(UNPRINTABLE.sub("?", line) for line in text.split("\n")), style)


def plain_line(text: str, style: str = "") -> Text:
    """Like `plain`, for a log line or a table cell, where a line break would let a name pass for another entry."""
    return plain(text.replace("\n", "\\n"), style)


def on_stderr(line: str) -> None:
    print(plain_line(f"fusewright: {line}").plain, file=sys.stderr, flush=True)


class Narrator:
    """Passes lines of progress on. While it is entered, a thread breaks any long silence with what is being done."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress, self._lock, self._ended = progress, threading.RLock(), threading.Event()
        self._doing, self._asked = "", dict[str, Envelope]()
        self._since = self._spoke = time.monotonic()

    def __enter__(self) -> Self:
        if self._progress:
            threading.Thread(target=self._break_silences, name="fusewright-progress", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._ended.set()

    def say(self, line: str) -> None:
        """Reports something that has happened."""
        with self._lock:
            self.heard()
            if self._progress:
                self._progress(shortened(line))

    def begin(self, step: str) -> None:
        """Reports a step that is starting."""
        self.doing(step)
        self.say(step)

    def doing(self, step: str) -> None:
        """Notes a small step, which is reported only after a silence. With no step, silences are left alone."""
        self._doing, self._since = step, time.monotonic()

    def heard(self) -> None:
        self._spoke = time.monotonic()

    def observe(self, envelope: Envelope) -> None:
        """Reports the results of a run's steps."""
        if envelope.sender == "orchestrator":
            self._asked[envelope.id] = envelope
            if step := envelope.payload.get("allowance", {}).get("step"):
                self.doing(f"asking the model ({step})")
        elif line := gist(self._asked.get(envelope.parent_id or ""), envelope):
            self.say(f"{envelope.sender}: {line}")

    def _break_silences(self) -> None:
        while not self._ended.wait(max(self._spoke + QUIET_S - time.monotonic(), QUIET_S / 10)):
            with self._lock:
                now = time.monotonic()
                if self._doing and now >= self._spoke + QUIET_S and not self._ended.is_set():
                    self.say(f"still working: {self._doing} ({now - self._since:.0f} s so far)")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here means that a kernel was rejected."""
        self.quiet = True
        raise BrokenPipeError


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not fit the locale.
            sys.stdout.reconfigure(errors="backslashreplace")
        self._out = _Console(markup=False, highlight=False, emoji=False)
        self._err = _Console(markup=False, highlight=False, emoji=False, stderr=True)
        for console in (self._out, self._err):
            if not console.is_terminal:
                console.width = max(console.width, 120)
        self._status = Status("", console=self._err) if self._err.is_terminal else None
        self._started = time.monotonic()
        self._agent = "runner"
        self._asked: dict[str, Envelope] = {}
        self.narrator = Narrator(None if self._status else lambda line: self.log(self._agent, line))
        """A long command enters this. A live line needs no such help."""
        self.subject = ""
        """When set, it labels the live line and nothing else is logged: a suite prints a row for each problem."""
        self.file_names: list[str] = []
        """The file names on the command line. A line break in one is never printed, in whatever message."""

    def __enter__(self) -> "Terminal":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.settle()

    def progress(self, doing: str) -> None:
        self.narrator.doing(f"{self.subject} {doing}".strip())
        if self._status:
            self._status.update(plain_line(f"{self.subject} {self._agent}: {doing}".strip(), "dim"))
        elif not self.subject:
            self.log(self._agent, doing)

    def observe(self, envelope: Envelope) -> None:
        if envelope.sender == "orchestrator":
            self._agent, self._asked[envelope.id] = envelope.recipient, envelope
            if envelope.payload.get("kept"):
                self.log("kept", f"what was there before is now {envelope.payload['kept']}")
            if step := envelope.payload.get("allowance", {}).get("step"):
                self.progress(f"asking the model ({step})")
        elif not self.subject and (line := gist(self._asked.get(envelope.parent_id or ""), envelope)):
            self.log(envelope.sender, line, "bold")

    def show(self, text: str) -> None:
        self._err.print(self._names_joined(plain(f"\n{text}\n")), soft_wrap=True)

    def aside(self, *shown: RenderableType) -> None:
        for part in shown:
            self._err.print(part)

    def confirm(self, question: str) -> bool:
        """Asks a yes-or-no question. No answer counts as no."""
        self.settle()
        self._err.print(plain(f"{question} [y/N] ", "bold"), end="")
        try:
            answer = sys.stdin.readline() if sys.stdin else ""
        except (OSError, ValueError):
            answer = ""
        if not (answer and sys.stdin.isatty()):
            self._err.print()
        self.__enter__()
        return answer.strip().lower() in ("y", "yes")

    def log(self, who: str, what: str, style: str = "") -> None:
        clock = Text(f"{time.monotonic() - self._started:6.1f} s  ", "dim")
        self.narrator.heard()
        self._err.print(clock + plain_line(f"{who:<11} ", style) + plain_line(shortened(what)), soft_wrap=True)

    def result(self, document: Any, *shown: RenderableType) -> None:
        self.settle()
        if self.as_json:
            print(json.dumps(document, indent=2), flush=True)
        else:
            for part in shown:
                is_text = isinstance(part, Text)
                self._out.print(self._names_joined(part) if isinstance(part, Text) else part, soft_wrap=is_text)

    def verbatim(self, text: str) -> None:
        """Prints a file's text exactly, unless it goes to a terminal, which would act on escape codes."""
        self.settle()
        print(plain(text).plain if self._out.is_terminal else text, end="", flush=True)

    def fail(self, kind: str, message: str, kept: dict[str, Any] | None = None, *shown: RenderableType) -> None:
        """Reports an error. `kept` and `shown` are any partial result, as JSON and for people."""
        self.result({**(kept or {}), "error": {"kind": kind, "message": message}}, *shown)
        lines = self._names_joined(plain(shortened(message))).plain.replace("\n", "\n       ")
        self._err.print(Text("error: ", "bold red") + Text(lines), soft_wrap=True)

    def _names_joined(self, text: Text) -> Text:
        for name in (plain(name).plain for name in self.file_names if "\n" in name):
            text.plain = text.plain.replace(name, name.replace("\n", "?"))  # The same length, so styles stay in place.
        return text

    def settle(self) -> None:
        self.narrator.doing("")
        if self._status:
            self._status.stop()
