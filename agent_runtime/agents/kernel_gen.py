"""Kernel-gen has the runner render the designer's schedules and race them."""

from agent_runtime.agent import Agent
from agent_runtime.contracts.jobs import Candidate, TuneJob
from agent_runtime.dispatch import Context, dispatch
from agent_runtime.errors import InputError
from agent_runtime.tools import TUNE


def generate(context: Context, request: TuneJob) -> Candidate:
    if not request.schedules:
        raise InputError("`generate` needs at least one schedule")
    return dispatch(context, TUNE, request)


KERNEL_GEN = Agent("kernel-gen", "generate", TuneJob, Candidate, generate)
