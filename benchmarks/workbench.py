"""Times the workbench's answers, on the first draft of each recorded search for the CPU."""

import json
import statistics
import time

from agent_runtime.contracts.problem import Problem
from agent_runtime.contracts.workbench import Action, TryJob
from agent_runtime.llm.recording import Recorded
from benchmarks.models import RECORDINGS, SEARCHES
from fusewright.local import start_runner

CALLS: dict[str, tuple[Action, int]] = {
    "first check": ("check", 0),
    "check after an edit": ("check", 1),
    "time": ("time", 1),
    "assembly": ("assembly", 1),
    "thorough check": ("check all", 1),
}
"""Each is an action, and the number of edits before it."""


def first_draft(name: str) -> str:
    files = sorted((RECORDINGS / name).glob("*.write.1.1.*.json"))
    calls = (call for file in files for call in Recorded.model_validate_json(file.read_bytes()).reply.tool_calls)
    return str(next(json.loads(call.arguments)["code"] for call in calls if call.name == "write"))


def main() -> None:
    times_s: dict[str, list[float]] = {name: [] for name in CALLS}
    with start_runner() as runner:
        for one in SEARCHES:
            if "--target" in one.flags or not (file := one.file(None)):
                continue
            problem = Problem(source=file.read_text(encoding="utf-8"), dsl="cpp", backward="--backward" in one.flags)
            found, draft = runner.inspect(problem), first_draft(one.name)
            for name, (action, edits) in CALLS.items():
                code = draft.replace('extern "C"', "/* Edited. */ " * edits + 'extern "C"', 1)
                start = time.monotonic()
                told = runner.try_out(TryJob(prepared=found.prepared, graph=found.graph, code=code, action=action))
                times_s[name].append(time.monotonic() - start)
                assert told.passed and (code != draft or not edits), (one.name, told.text)
    print("| call | median | mean | longest |\n| --- | --- | --- | --- |")
    for name, taken in times_s.items():
        print(f"| {name} | {statistics.median(taken):.1f} s | {statistics.mean(taken):.1f} s | {max(taken):.1f} s |")


if __name__ == "__main__":
    main()
