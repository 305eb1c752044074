"""Reads the files that an inquiry carries. No file is ever opened by its name."""

import base64
import binascii
from collections.abc import Callable, Sequence

from agent_runtime.analysis.contracts import Case, Document, Inquiry, Options
from agent_runtime.analysis.digest import Digest
from agent_runtime.analysis.readers import read_all
from agent_runtime.analysis.readers.merging import merged
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.analysis.rules.hardware import hardware_of
from agent_runtime.errors import InputError, TooLargeError
from agent_runtime.units import show_bytes

MOST_UNPACKED_BYTES = 100_000_000
"""The limit on one run's files. A replica has little memory, and gzip can hide a thousand times its size."""
MOST_WHOLE_BYTES = 4_000_000


def case_of(inquiry: Inquiry, heartbeat: Callable[[], None]) -> Case:
    options = {name: getattr(inquiry, name) for name in Options.model_fields}
    if inquiry.baseline and not inquiry.files:
        raise InputError("there is a `baseline`, and no `files` to compare with it")
    run = _digest(inquiry.files, heartbeat) if inquiry.files else Digest(origins=())
    case = Case(run=run, baseline=_digest(inquiry.baseline, heartbeat) if inquiry.baseline else None, **options)
    hardware_of(case)  # A misspelt device is refused whichever tools come to run.
    return case


def _digest(files: Sequence[Document | Digest], heartbeat: Callable[[], None]) -> Digest:
    sources = [
        Source(f.name, _contents(f), heartbeat, most_whole=MOST_WHOLE_BYTES) for f in files if isinstance(f, Document)
    ]
    left = MOST_UNPACKED_BYTES
    for source in sources:
        with source.opened() as file:
            while left >= 0 and (chunk := file.read(1 << 20)):
                left -= len(chunk)
        if left < 0:
            raise TooLargeError(
                f"{source.name}: files that are sent may unpack to {show_bytes(MOST_UNPACKED_BYTES)} in all; send what "
                "`fusewright analyze FILE --save-digest DIGEST` writes"
            )
    return merged([*(file for file in files if isinstance(file, Digest)), *read_all(sources)])


def _contents(document: Document) -> bytes:
    if document.text is not None:
        return document.text.encode(errors="replace")
    try:
        return base64.b64decode("".join((document.base64 or "").split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise InputError(f"{document.name}: its `base64` is cut off or damaged ({error})") from None
