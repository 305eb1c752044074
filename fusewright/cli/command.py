"""One subcommand of `fusewright`: its name, its arguments and the function that runs it."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from fusewright.terminal import Terminal


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace, Terminal], int]

    @classmethod
    def of(cls, file: ModuleType) -> "Command":
        return cls(file.__name__.rpartition(".")[2], file.__doc__ or "", file.add_arguments, file.run)
