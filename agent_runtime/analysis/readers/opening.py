"""Opens a file, or bytes that were sent in its place, as an unpacked and decoded stream."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from agent_runtime.errors import InputError, TooLargeError
from agent_runtime.units import show_bytes

LONGEST_LINE = 4_000_000
Line = tuple[int, str]


class UnknownFormatError(InputError):
    """None of the readers is for this file."""


@dataclass(frozen=True)
class Source:
    name: str
    content: Path | bytes
    heartbeat: Callable[[], None] = lambda: None
    is_optional: bool = False
    """Whether the file was found in a folder, which may also hold files that are not profiles."""
    most_whole: int = 50_000_000
    """The limit in bytes on JSON that is not a trace, and so cannot be streamed."""

    def fault(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self.name}{f', line {line}' if line else ''}: {cause}")

    def unknown(self, cause: str) -> UnknownFormatError:
        return UnknownFormatError(f"{self.name}: {cause}")

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        try:
            with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as file:
                is_packed = file.read(2) == b"\x1f\x8b"
                file.seek(0)
                yield cast(BinaryIO, gzip.GzipFile(fileobj=file) if is_packed else file)
        except EOFError:
            raise self.fault("the file is cut off: its gzip stream ends early. Copy or export it again") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.fault(f"its gzip stream is damaged ({error})") from None
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror or error}") from None

    def head(self, size: int = 4096) -> bytes:
        with self.opened() as file:
            return file.read(size)

    def whole(self) -> str:
        if len(data := self.head((most := self.most_whole) + 1)) > most:
            raise TooLargeError(f"{self.name} is over the limit of {show_bytes(most)} for a file of its kind")
        return data.decode("utf-8-sig", "replace")

    @contextlib.contextmanager
    def text(self) -> Iterator[TextIO]:
        """A profiled program's own output may be in the file, so a byte that is not UTF-8 is no error."""
        with self.opened() as file:
            yield io.TextIOWrapper(file, "utf-8-sig", errors="replace")

    def lines(self, text: TextIO) -> Iterator[Line]:
        """Yields numbered lines with their line ends, so that a last line that was cut off can be recognised."""
        for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
            if not number % 10_000:
                self.heartbeat()
            yield number, line
