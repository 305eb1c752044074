"""Failures that end a job. Each is written for the user; a wrong kernel is a `Verdict`, not an error."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar


class FusewrightError(Exception):
    """The base of every error that Fusewright raises on purpose."""

    exit_code: ClassVar[int] = 1


class NoKernelError(FusewrightError):
    """Every attempt failed, or the operator is beyond the generator."""


class InputError(FusewrightError):
    """A file or an option is wrong, and the user can mend it."""

    exit_code = 2


class UndecidedError(FusewrightError):
    """The question cannot be answered on this machine or for this problem."""

    exit_code = 3


class CancelledError(FusewrightError):
    """Someone asked for the work to stop."""


class NotFoundError(InputError):
    """No agent, deployment, message or run has that name."""


class ConflictError(InputError):
    """The request contradicts an earlier one, which stands."""


class TooLargeError(InputError):
    """The input is over a stated limit on size."""


class BusyError(UndecidedError):
    """A mailbox or Redis is full, or a sender is over its rate. The same request may succeed later."""


class ProviderError(UndecidedError):
    """No LLM gave an answer."""


class ContextOverflowError(ProviderError):
    """The prompt is too long for the LLM. A shorter one may succeed."""


class NoToolsError(ProviderError):
    """The LLM cannot be offered tools. The same request without them may succeed."""


class RefusalError(ProviderError):
    """The provider declined the request. It is not asked again, and nor is any other."""


class BudgetError(FusewrightError):
    """The next call to an LLM would cost more than is left."""


class ToolError(FusewrightError):
    """A tool failed. An LLM is told, and may try something else."""


class DeniedError(ToolError):
    """A call needed approval, and did not get it."""


class LeaseLost(BaseException):
    """The message is another worker's now. Not an `Exception`, so that nothing turns it into a result."""


def _subclasses(base: type[FusewrightError]) -> list[type[FusewrightError]]:
    return [kind for child in base.__subclasses__() for kind in (child, *_subclasses(child))]


BY_NAME = {kind.__name__: kind for kind in _subclasses(FusewrightError)} | {"NoRoomError": BusyError}
"""The errors above by their names, so that one can be raised again on the other side of a process boundary."""


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns the failed import of an optional package into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UndecidedError(f"not installed: {error.name}; install Fusewright with its [{extra}] extra") from None
