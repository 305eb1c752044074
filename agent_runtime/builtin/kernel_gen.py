"""Kernel-gen has the runner render and benchmark the designer's schedules. With an LLM, it writes and repairs code."""

import math
import re
from dataclasses import replace
from functools import partial

from agent_runtime.builtin.workbench import Workbench
from agent_runtime.contracts.conversation import Budget
from agent_runtime.contracts.jobs import Assembled, AssembleJob, Candidate, TuneJob
from agent_runtime.contracts.tasks import WriteTask, Written
from agent_runtime.core.agent import Agent, Handler
from agent_runtime.core.context import Context
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.loop.chatting import CHAT
from agent_runtime.core.loop.consulting import MOST_TURNS, Consultation
from agent_runtime.core.replies import BadReplyError, clipped, code_defining, prose, sections
from agent_runtime.core.tool import ASSEMBLE, TUNE
from agent_runtime.errors import BudgetError, ContextOverflowError, InputError, ProviderError, RefusalError

CONVERSATIONS_SHARE = 0.75
"""The rest of an attempt's time is kept for the gates."""
CALLS_FOR_EACH = 6


def generate(context: Context, request: TuneJob) -> Candidate:
    if not request.schedules:
        raise InputError("`generate` needs at least one schedule")
    return dispatch(context, TUNE, request)


def write(context: Context, task: WriteTask) -> Written:
    """Has the LLM write a kernel. If the conversation is cut short, its best draft still goes to the gates."""
    budget = task.allowance
    if task.tool_calls:
        budget = budget.model_copy(update={"seconds": CONVERSATIONS_SHARE * budget.seconds})
    bench = Workbench(task.situation, task.tool_calls, lambda: consultation.meter.left_s, task.earlier)
    consultation: Consultation = Consultation(
        _with_limits(context, task.tool_calls, budget),
        budget,
        tools=bench.tools if task.tool_calls else (),
        most_turns=MOST_TURNS + task.tool_calls // 2,
        can_start_again=lambda: not bench.best(),
    ).offering("write", task.situation.inspection.prepared, task.sketch.skills)
    facts = {"situation": task.situation, "idea": task.idea, "sketch": task.sketch.text, "earlier": task.earlier}
    try:
        written = consultation.ask(task.move, partial(_read, task, bench), 20_000, calls=task.tool_calls, **facts)
    except RefusalError:  # The search must end here, and not go on to ask again.
        raise
    except (BadReplyError, BudgetError, ProviderError) as error:
        if best := bench.best():
            written = Written(code=best, cut_short=str(error))
        elif isinstance(error, ContextOverflowError) and bench.drafts:
            raise BadReplyError(str(error)) from None  # It is this code that is too long, so other attempts may fit.
        else:
            raise
    return written.model_copy(update={"tool_calls": task.tool_calls - bench.calls_left})


def _with_limits(context: Context, runner_calls: int, budget: Budget) -> Context:
    """Raises the card's limit by what the budget allows on the workbench, where most calls follow an edit or two.

    The budget becomes the card's too. Those limits count every delivery of a message, so a replica that takes over
    the conversation has only what the last one left.
    """
    limits = context.card.limits
    allowed = budget.within(Budget(tokens=limits.tokens or math.inf, usd=limits.usd))
    changes = {
        "tool_calls": limits.tool_calls + CALLS_FOR_EACH * runner_calls,
        "tokens": None if math.isinf(allowed.tokens) else max(math.ceil(allowed.tokens), 1),
        "usd": allowed.usd,
    }
    return replace(context, card=context.card.model_copy(update={"limits": limits.model_copy(update=changes)}))


def _read(task: WriteTask, bench: Workbench, reply: str) -> Written:
    parts = dict(sections(prose(reply), "submit", "stop"))
    stopped = (clipped(parts["STOP"], 700) or "no reason given") if "STOP" in parts else None
    code = code_defining("ModelNew", reply)
    if not code and "SUBMIT" in parts:
        number = re.search(r"\d+", parts["SUBMIT"].partition("\n")[0])
        try:
            code = bench.code_of(int(number[0][:9]) if number else None)
        except InputError as error:
            raise BadReplyError(str(error)) from None
        if task.move == "improve" and task.earlier and code == task.earlier.code:
            return Written(stopped=stopped or "no draft was faster")
    if code:
        return Written(code=code, stopped=stopped)
    if stopped and (task.move == "improve" or bench.calls_left < task.tool_calls):
        return Written(stopped=stopped)
    instead = ", and no `SUBMIT:` line with a draft's number" if bench.calls_left < task.tool_calls else ""
    raise BadReplyError(f"the reply holds no complete python block that defines `class ModelNew`{instead}")


WRITE = Handler("write", WriteTask, Written, write)
FINISH = Handler("assemble", AssembleJob, Assembled, lambda context, job: dispatch(context, ASSEMBLE, job))
KERNEL_GEN = Agent("kernel-gen", "generate", TuneJob, Candidate, generate, (WRITE, FINISH, CHAT))
