"""Kernel-gen has the runner render and benchmark the designer's schedules. With an LLM, it writes and repairs code."""

from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, TuneJob
from agent_runtime.contracts.tasks import WriteTask, Written
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.chatting import CHAT
from agent_runtime.core.loop.consulting import Consultation
from agent_runtime.core.replies import BadReplyError, clipped, code_defining, sections
from agent_runtime.core.tool import ASSEMBLE, TUNE
from agent_runtime.errors import ContextOverflowError, InputError


def generate(context: Context, request: TuneJob) -> Candidate:
    if not request.schedules:
        raise InputError("`generate` needs at least one schedule")
    return dispatch(context, TUNE, request)


def write(context: Context, task: WriteTask) -> Written:

    def read(reply: str) -> Written:
        if code := code_defining("ModelNew", reply):
            return Written(code=code)
        if task.move == "improve" and (stop := sections(reply, "stop")):
            return Written(stopped=clipped(stop[0][1], 300) or "no reason given")
        raise BadReplyError("the reply holds no complete python block that defines `class ModelNew`")

    prepared = task.situation.inspection.prepared
    consultation = Consultation(context, task.allowance).offering("write", prepared, task.sketch.skills)
    facts = {"situation": task.situation, "idea": task.idea, "sketch": task.sketch.text, "earlier": task.earlier}
    try:
        return consultation.ask(task.move, read, 20_000, **facts)
    except ContextOverflowError as error:
        if not task.earlier:
            raise
        raise BadReplyError(str(error)) from None  # It is this code that is too long, so other attempts may fit.


WRITE = Handler("write", WriteTask, Written, write)
FINISH = Handler("assemble", AssembleJob, Assembled, lambda context, job: dispatch(context, ASSEMBLE, job))
KERNEL_GEN = Agent("kernel-gen", "generate", TuneJob, Candidate, generate, (WRITE, FINISH, CHAT))
