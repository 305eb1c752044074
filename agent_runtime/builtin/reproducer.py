"""Writes the script that repeats a rejection."""

from agent_runtime.contracts.jobs import VerifyJob

_SCRIPT = '''"""Repeats a rejection by Fusewright, on the same inputs. Give it a kernel's path to try a mended one."""

import pathlib
import sys

import fusewright

PROBLEM = {problem}

KERNEL = {kernel}

review = fusewright.verify(
    PROBLEM,
    pathlib.Path(sys.argv[1]) if sys.argv[1:] else KERNEL,
{options}
)
print(review.diagnosis, *(gate.excerpt for gate in review.verdict.gates if gate.excerpt), sep="\\n")
sys.exit(0 if review.verdict.accepted else 1)
'''


def reproducer(job: VerifyJob, seed: int) -> str:
    problem = job.prepared.problem
    options = {"seed": seed} | problem.model_dump(
        include={"dsl", "target", "eval", "tf32", "freeze", "backward", "timeout_s", "files", "kernel_files"},
        exclude_defaults=True,
    )
    options |= job.model_dump(
        include={"timing", "allow_ops", "other_batches", "against", "strict"}, exclude_defaults=True
    )
    return _SCRIPT.format(
        problem=_literal(problem.source),
        kernel=_literal(job.source),
        options="\n".join(f"    {name}={value!r}," for name, value in options.items()),
    )


def _literal(text: str) -> str:
    """Quotes the text a line at a time, so that it stays readable and nothing in it can end the string."""
    return "(\n" + "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True) or [""]) + ")"
