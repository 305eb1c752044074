"""Fusewright turns PyTorch code into a faster kernel, and proves it."""

from agent_runtime.contracts.asking import Approval, Evidence, Note, Result
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.contracts.whole_model import ModelPlan, ModelReceipt
from agent_runtime.errors import (
    BudgetError,
    DeniedError,
    FusewrightError,
    InputError,
    NoKernelError,
    ToolError,
    UndecidedError,
)
from agent_runtime.functions import tool
from agent_runtime.own.handling import HandlerContext as Context
from agent_runtime.version import VERSION
from fusewright.agents import Agent, Registry
from fusewright.api import Optimized, optimize, verify
from fusewright.client import Client
from fusewright.whole_model import OptimizedModel, kernel_counts, optimize_model, plan_model

__version__ = VERSION
__all__ = [
    "Agent",
    "Approval",
    "BudgetError",
    "Client",
    "Context",
    "DeniedError",
    "Evidence",
    "FusewrightError",
    "InputError",
    "ModelPlan",
    "ModelReceipt",
    "NoKernelError",
    "Note",
    "Optimized",
    "OptimizedModel",
    "Receipt",
    "Registry",
    "Result",
    "Review",
    "SearchBudget",
    "ToolError",
    "UndecidedError",
    "Verdict",
    "kernel_counts",
    "optimize",
    "optimize_model",
    "plan_model",
    "tool",
    "verify",
]
