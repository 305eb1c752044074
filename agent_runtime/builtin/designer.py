"""The designer asks the compiler which schedules are worth measuring. With an LLM, it sketches an idea."""

from agent_runtime.builtin.estimates import time_ms_in
from agent_runtime.contracts.jobs import DesignRequest
from agent_runtime.contracts.schedule import Region
from agent_runtime.contracts.steps import Design
from agent_runtime.contracts.tasks import Sketch, SketchTask
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.chatting import CHAT
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import nonempty, sections
from agent_runtime.core.tool import SCHEDULES
from agent_runtime.units import counted, show_bytes


def design(context: Context, request: DesignRequest) -> Design:
    sketch = "; ".join(map(_describe, request.partition.regions))
    return Design(schedules=dispatch(context, SCHEDULES, request).schedules, sketch=sketch)


def _describe(region: Region) -> str:
    shape = {
        "pointwise": counted(region.rows, "element"),
        "rows": f"{counted(region.rows, 'row')} of {region.length:,}, vectorised along the row",
        "columns": f"{counted(region.rows, 'column')} of {region.length:,}, vectorised across columns",
        "scan": f"{counted(region.rows, 'scan')} of {region.length:,}",
    }[region.kind]
    return f"{shape} (reads {show_bytes(region.bytes_read)}, writes {show_bytes(region.bytes_written)})"


def sketch(context: Context, task: SketchTask) -> Sketch:
    consultation = Consultation(context, task.allowance).offering("design", task.situation.inspection.prepared)
    text = consultation.ask("sketch", nonempty, 12_000, situation=task.situation, idea=task.idea)
    predicted = dict(sections(text, "predicted")).get("PREDICTED", "")
    predicted_ms = None if task.situation.inspection.prepared.machine.emulates else time_ms_in(predicted)
    return Sketch(text=text, skills=tuple(consultation.loaded), predicted_ms=predicted_ms)


SKETCH = Handler("sketch", SketchTask, Sketch, sketch)
DESIGNER = Agent("designer", "design", DesignRequest, Design, design, (SKETCH, CHAT))
