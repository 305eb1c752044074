"""The part of the largest-shapes gate that deals with offsets beyond 32 bits, which no reduced shape reaches."""

from gpu_runner.problem.source import as_if_on_gpu
from gpu_runner.sandbox.processes import ChildError
from gpu_runner.verify.context import COMPILE_LIMIT_S, UncheckedError, VerificationContext, ask_reference

LIMIT = 2**31


def require_wide_offsets(context: VerificationContext, checked: str) -> None:
    """Raises `UncheckedError` unless the kernel's own tensors are within 32 bits, as they are if it stores no scores,
    or the code that was compiled for the real shapes multiplies no 32-bit integers."""
    job, problem = context.job, context.job.prepared.problem
    with context.sandbox.child("compiler", "cpu", problem.timeout_s, cache=context.builds) as child:
        ask_reference(child, "load", problem.model_dump_json(), job.prepared.machine.aim.target)
        child.decides = False
        try:
            child.call("compile", as_if_on_gpu(job.source, job.filename), job.filename, at_least_s=COMPILE_LIMIT_S)
            reply = child.call("offsets")
        except ChildError:
            reply = None
    match reply:
        case (int(most_elements), _) if most_elements < LIMIT:
            return
        case (_, []):
            context.notes.append(
                "the real offsets pass 32 bits, and none such were run; their compiled code multiplies only in 64"
            )
            return
        case (_, [str(name), *_]):
            why = f", and {name[:100]} multiplies in 32 bits"
        case _:
            why = ""
    raise UncheckedError(f"it is right at {checked}, but the real offsets pass 32 bits, none such were run{why}")
