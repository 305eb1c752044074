"""Kernels in each DSL, from tests/data/kernels/dsls, judged as they are or with one fault put in."""

from agent_runtime.contracts.jobs import VerifyJob
from agent_runtime.contracts.problem import Problem
from benchmarks.verifier import KERNELS


def text(name, edit=None):
    source = (KERNELS / "dsls" / f"{name}.py").read_text()
    for old, new in zip(edit[::2], edit[1::2], strict=True) if edit else ():
        assert old in source
        source = source.replace(old, new)
    return source


def verdict_on(runner, name, edit=None, target=None, timing=False, **sizes):
    """`name` is the problem's and the DSL's, as in `softmax.cuda`."""
    stem, _, dsl = name.partition(".")
    overrides = {name: repr(value) for name, value in sizes.items()}
    prepared = runner.prepare(Problem(source=text(f"{stem}.problem"), dsl=dsl, target=target, overrides=overrides))
    return runner.verify(VerifyJob(prepared=prepared, source=text(name, edit), timing=timing, seed=1))


def cause(verdict):
    assert verdict.failure, verdict
    return f"{verdict.failure.gate}: {verdict.failure.detail}"
