"""Brings a kernel that was won on a stack into the caller's own store."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from agent_runtime.contracts.messages import Optimized
from agent_runtime.contracts.problem import Inspection
from agent_runtime.errors import FusewrightError, NotFoundError
from orchestrator.storage.kernel_store import KernelStore, is_won


def keep_if_won(answer: Any, run_of: Callable[[str], Mapping[str, Any]]) -> None:
    """`answer` is whatever a stack has answered. `run_of` fetches a run, whose trace has the kernel's graph."""
    payload = answer.get("payload") if isinstance(answer, dict) else None
    try:
        result = Optimized.model_validate(payload)
    except ValueError:
        return
    if not is_won(result.receipt):
        return
    try:
        results = (each["payload"] for each in run_of(result.run_id)["trace"] if each["payload_type"] == "result")
        if not (inspection := next((each["inspection"] for each in results if "inspection" in each), None)):
            raise NotFoundError("its trace no longer has the graph")
        KernelStore().keep(Inspection.model_validate(inspection), result.kernel, result.receipt)
    except (FusewrightError, OSError, ValueError) as error:  # The caller still gets the kernel.
        message = f"Fusewright: the kernel of run {result.run_id} is not kept for torch.compile: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
