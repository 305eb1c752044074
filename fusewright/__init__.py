"""Fusewright turns PyTorch code into a faster kernel, and proves it."""

from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.errors import FusewrightError, InputError, NoKernelError, UndecidedError
from agent_runtime.version import VERSION
from fusewright.api import Optimized, optimize, verify
from fusewright.client import Client

__version__ = VERSION
__all__ = [
    "Client",
    "FusewrightError",
    "InputError",
    "NoKernelError",
    "Optimized",
    "Receipt",
    "Review",
    "SearchBudget",
    "UndecidedError",
    "Verdict",
    "optimize",
    "verify",
]
