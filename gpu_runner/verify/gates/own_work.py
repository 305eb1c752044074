"""This gate checks that the kernel computes its result itself, and does not have PyTorch do it."""

from agent_runtime.contracts.problem import FRAMEWORK_LABELS
from agent_runtime.contracts.schedule import ExternOp, outcome_of
from gpu_runner.verify.context import Gate, RejectedError, VerificationContext
from gpu_runner.verify.draws import NOISE
from gpu_runner.verify.operators import standing, unknown


class OwnWork(Gate):
    name = "own work"

    def run(self, context: VerificationContext) -> str:
        misspelt = unknown(context.job.allow_ops)
        context.notes += [f"PyTorch has no operator called {name!r} to allow" for name in misspelt]
        if context.has_helpers:
            raise RejectedError("its calls set other processes to work, where nothing can be observed")
        left = [f"{op.op}{'' if op.library else ' (allowed)'}" for op in require_own_work(context)]
        label = FRAMEWORK_LABELS[context.problem.framework]
        did = "allocated, viewed, copied and drew noise" if context.samples else "allocated, viewed and copied"
        return f"{label} only {did}" + (f", and ran {', '.join(left)}" if left else "")


def require_own_work(context: VerificationContext) -> tuple[ExternOp, ...]:
    """Judges every operator seen so far, and returns those left to PyTorch."""
    chains = [chain for chain in context.chains if not (context.has_dropout and _draws_a_seed(chain))]
    found = sorted({standing(chain, context.job.allow_ops) for chain in chains})
    if context.samples:
        found = [(kind, name) for kind, name in found if name.removeprefix("aten::") not in NOISE]
    if forbidden := [name for kind, name in found if kind == "forbidden"]:
        raise RejectedError(
            f"it left {', '.join(forbidden[:12])} to {_owner(forbidden[0])}. If "
            f"that is meant, pass --allow-op {','.join(forbidden[:12]).replace('aten::', '')}; it is then `partial`"
        )
    left = tuple(
        ExternOp(op=name, library=kind == "library", reason="" if kind == "library" else "allowed")
        for kind, name in found
        if kind != "free"
    )
    context.findings |= {"left_to_pytorch": left, "outcome": outcome_of(left)}
    return left


def _draws_a_seed(chain: tuple[str, ...]) -> bool:
    return any(entry.partition(".")[0] in ("aten::randint", "aten::random_") for entry in chain)


def _owner(operator: str) -> str:
    return FRAMEWORK_LABELS.get(operator.partition("::")[0], "PyTorch")
