"""Asks the analysis specialists about the kernel that a search must beat, for the planner's prompt."""

import contextlib

from agent_runtime.analysis.agents.analysts import SPECIALISTS
from agent_runtime.analysis.contracts import Case
from agent_runtime.analysis.digest import Code, Digest, Origin
from agent_runtime.analysis.knowledge import sheet
from agent_runtime.analysis.readers.formats import code
from agent_runtime.analysis.readers.formats.receipts import MEASURED, device_of, kernels_of
from agent_runtime.analysis.readers.opening import Source
from agent_runtime.contracts.tasks import Situation
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.errors import InputError

MOST_FINDINGS = 6


def advice_on(context: Context, situation: Situation) -> list[str]:
    """Returns the specialists' findings that point at a launch or a line and call for a change.

    What they say of the whole call follows from its time alone. It would fit any kernel, and the prompt has the time.
    """
    run = Digest(
        origins=(Origin(name=MEASURED, format="verdict"),),
        device=device_of(situation.inspection.prepared.machine, situation.timing),
        kernels=kernels_of(situation.timing, situation.resources, situation.profile),
        code=_code(situation.generated),
    )
    answers = [(one.name, dispatch(context, one.tool, Case(run=run))) for one in SPECIALISTS]
    found = [(name, f) for name, answer in answers for f in answer.findings if f.change and f.kernel != MEASURED]
    # A kernel must keep the reference's types, so advice that changes results is of no use here.
    usable = {
        key: about["title"] for key, about in sheet("changes").items() if "results change" not in about["assumes"]
    }
    return [
        f"{name}, {finding.topic}: {finding.text}" + (f" {usable[finding.change]}." if finding.change in usable else "")
        for name, finding in found[:MOST_FINDINGS]
    ]


def _code(excerpt: str) -> tuple[Code, ...]:
    with contextlib.suppress(InputError):  # An excerpt need not parse.
        if digest := code.read(Source("its kernel", b""), excerpt):
            return digest.code
    return ()
