"""What the `fusewright` package exports."""

from agent_runtime.analysis.contracts import Analysis, Comparison, Findings, Narration, Recommendation, Report
from agent_runtime.analysis.digest import Digest
from agent_runtime.contracts.asking import Approval, Evidence, Note, Result
from agent_runtime.contracts.call import Call
from agent_runtime.contracts.conversation import SearchBudget
from agent_runtime.contracts.packing import PackReceipt
from agent_runtime.contracts.receipt import Receipt
from agent_runtime.contracts.steps import Review
from agent_runtime.contracts.verdict import Verdict
from agent_runtime.contracts.whole_model import ModelPlan, ModelReceipt
from agent_runtime.custom.handling import HandlerContext as Context
from agent_runtime.errors import (
    BudgetError,
    DeniedError,
    FusewrightError,
    InputError,
    NoKernelError,
    ToolError,
    UndecidedError,
)
from agent_runtime.tools.functions import tool
from fusewright import analysts
from fusewright.agents import Agent, Registry
from fusewright.analysts import analyze, compare, read_profile
from fusewright.api import Optimized, optimize, verify
from fusewright.client import Client
from fusewright.explaining import explain
from fusewright.model.api import OptimizedModel, kernel_counts, optimize_model, plan_model
from fusewright.pack.api import Packed, pack

__all__ = [
    "Agent",
    "Analysis",
    "Approval",
    "BudgetError",
    "Call",
    "Client",
    "Comparison",
    "Context",
    "DeniedError",
    "Digest",
    "Evidence",
    "Findings",
    "FusewrightError",
    "InputError",
    "ModelPlan",
    "ModelReceipt",
    "Narration",
    "NoKernelError",
    "Note",
    "Optimized",
    "OptimizedModel",
    "PackReceipt",
    "Packed",
    "Receipt",
    "Recommendation",
    "Registry",
    "Report",
    "Result",
    "Review",
    "SearchBudget",
    "ToolError",
    "UndecidedError",
    "Verdict",
    "analysts",
    "analyze",
    "compare",
    "explain",
    "kernel_counts",
    "optimize",
    "optimize_model",
    "pack",
    "plan_model",
    "read_profile",
    "tool",
    "verify",
]
