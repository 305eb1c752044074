"""Prints each case as it ends, and then the share of operators that Fusewright ran. Exits with 1 if any case failed.

An operator is a call that reaches PyTorch's dispatcher and computes something, so views and allocations are none. The
share is those that eager makes, less those that a compiled call still makes, over those that eager makes. A library's
matmul counts as PyTorch's, and so does all that runs between graphs.
"""

import argparse
import dataclasses
import gc
import json
import os
import re
import statistics
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.coverage.architectures import architecture_cases
from benchmarks.coverage.judging import Case, Outcome, judge
from benchmarks.coverage.modules import module_cases
from fusewright.backend.options import Options
from gpu_runner.settings import SHARED_HEADERS
from gpu_runner.toolchains import DSLS

EMULATED = "bert|llama|t5|resnet|swin|(LayerNorm|GroupNorm|CrossEntropyLoss|MaxPool2d|Embedding|GLU|GRUCell)/.*"
"""The cases that are also checked as Triton, in the emulator."""


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coverage", description=__doc__)
    parser.add_argument("--only", default=".*", help="a regular expression for the whole name of a case, or its group")
    parser.add_argument("--samples", type=int, default=2, help="of each module in module_db; 0 takes all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--freeze", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("out/coverage"))
    parser.add_argument("--resume", action="store_true", help="skip the cases that passed in the last run")
    given = parser.parse_args(words)
    os.environ["FUSEWRIGHT_STRICT"] = "1"
    warnings.simplefilter("ignore")
    given.out.mkdir(parents=True, exist_ok=True)
    log = given.out / "outcomes.jsonl"
    earlier = log.read_text().splitlines() if given.resume and log.exists() else []
    outcomes = {(o.group, o.name): o for o in (Outcome(**json.loads(line)) for line in earlier)}
    with tempfile.TemporaryDirectory() as headers, log.open("a" if given.resume else "w", buffering=1) as file:
        DSLS["cpp"].prepare("", headers, headers)
        os.environ["CPATH"] = os.pathsep.join(filter(None, [os.environ.get("CPATH"), f"{headers}/{SHARED_HEADERS}"]))
        for case, options in _cases(given.samples or None, given.seed, given.freeze):
            has_passed = (known := outcomes.get((case.group, case.name))) and not known.fault
            if not has_passed and any(re.fullmatch(given.only, text) for text in (case.name, case.group)):
                outcomes[case.group, case.name] = outcome = judge(case, options)
                print(json.dumps(dataclasses.asdict(outcome)), file=file)
                print(_line(outcome), flush=True)
                gc.freeze()  # Dynamo collects after each graph, and would walk all of transformers each time.
    gc.unfreeze()
    print(summary(list(outcomes.values())))
    return int(any(outcome.fault for outcome in outcomes.values()))


def _cases(samples: int | None, seed: int, freeze: bool) -> Iterator[tuple[Case, Options]]:
    cases = [*architecture_cases(), *module_cases(samples, seed)]
    yield from ((case, Options(freeze=freeze)) for case in cases)
    if not torch.cuda.is_available():
        emulated = (case._replace(group="emulated Triton") for case in cases if re.fullmatch(EMULATED, case.name))
        yield from ((case, Options(triton=True)) for case in emulated)


def _line(outcome: Outcome) -> str:
    left = f"{outcome.ours} of {outcome.operators}  {_listed(Counter(outcome.left))}"
    return f"{outcome.group:<20}{outcome.name:<32}{f'FAILED  {outcome.fault}' if outcome.fault else left}"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


def summary(outcomes: Sequence[Outcome]) -> str:
    lines = ["", "| Group | Cases | Equal to eager | Operators | Ours | Median case |", "|---|---|---|---|---|---|"]
    groups = {group: [o for o in outcomes if o.group == group] for group in dict.fromkeys(o.group for o in outcomes)}
    models = [o for o in outcomes if o.group not in ("module_db", "emulated Triton")]
    for group, own in (groups | ({"all architectures": models} if models else {})).items():
        total, shares = sum(o.operators for o in own), [o.ours / o.operators for o in own if o.operators] or [0]
        figures = f"{total} | {sum(o.ours for o in own) / max(total, 1):.1%} | {statistics.median(shares):.1%}"
        lines.append(f"| {group} | {len(own)} | {sum(not o.fault for o in own)} | {figures} |")
    for title, own in (("the architectures", models), ("module_db", groups.get("module_db", []))):
        if left := sum((Counter(o.left) for o in own), Counter[str]()):
            lines += ["", f"Left to PyTorch in {title}: {_listed(left)}"]
    return "\n".join([*lines, *(["", *map(_line, failed)] if (failed := [o for o in outcomes if o.fault]) else [])])


if __name__ == "__main__":
    sys.exit(main())
