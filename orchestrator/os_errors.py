"""Turns a failed file operation into an error for the user."""

import contextlib
from collections.abc import Iterator

from agent_runtime.errors import InputError


@contextlib.contextmanager
def reported_as(failure: str, advice: str = "") -> Iterator[None]:
    """Raises `InputError("FAILURE: the system's reason; ADVICE")` in place of an `OSError`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror}" + (f"; {advice}" if advice else "")) from None
