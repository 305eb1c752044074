"""A problem beyond the generator, kernels for it, and a scripted team of models."""

import collections
import json

from tests.support.generating import problem
from tests.support.model_server import Say
from tests.support.timings import fewest_repeats, timing

# `by_sleeps` reads the times from the sleeps, so their order is the same whatever else the machine is doing.
RUNNING_MAX = "import time\n" + problem(
    "x: time.sleep(0.006); return x.double().cummax(-1).values.float()", "torch.randn(4, 33)"
)
TASKS = {
    "propose": "propose up to",
    "sketch": "Sketch this idea",
    "write": "Write this kernel",
    "repair": "Repair this kernel",
    "improve": "Make this kernel faster",
    "diagnose": "CAUSE:",
    "describe": "A user wrote:",
    "chat": "A user wrote to you",
}


def code(start="-inf", wait_s=0):
    return f'''import ctypes, time

_lib = build_cpp(r"""
using namespace fw;
extern "C" void running_max(const float* x, float* out, int64_t rows) {{
    for (int64_t r = 0; r < rows; ++r) {{
        float best = {start};
        for (int j = 0; j < 33; ++j) {{
            const float value = x[r * 33 + j];
            out[r * 33 + j] = best = value > best || value != value ? value : best;
        }}
    }}
}}
""")
_lib.running_max.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64]


class ModelNew(Model):
    def forward(self, x):
        {f"time.sleep({wait_s})" if wait_s else "pass"}
        out = torch.empty_like(x)
        _lib.running_max(x.data_ptr(), out.data_ptr(), len(x))
        return out
'''


def block(text):
    return Say(f"```python\n{text}```")


WRONG, SLOW, FAST = block(code(start="0")), block(code(wait_s=0.002)), block(code())
USUAL = {
    "propose": [Say("OUTLOOK: Much.\nIDEA: One scan\nNo indices."), Say("STOP: Enough.")],
    "sketch": [Say("Scan each row.")],
    "write": [FAST],
    "repair": [FAST],
    "improve": [Say("STOP: At the floor.")],
    "diagnose": [Say("CAUSE: best starts at 0.\nLESSON: Start a maximum at minus infinity.")],
}


def team(server, **scripts):
    """Each task's turns are given in order, and its last for ever. Returns the prompts that each task is sent."""
    scripts, prompts = USUAL | scripts, collections.defaultdict(list)

    def answer(body):
        task = next(name for name, mark in TASKS.items() if mark in body)
        prompts[task].append(body)
        turn = scripts[task][min(len(prompts[task]), len(scripts[task])) - 1]
        return turn(body) if callable(turn) else turn

    server.answer = answer
    return prompts


_DONE = {}


def remember_jobs(runner, monkeypatch, repeats_too=False):
    """The runner does each job for real once, and later tests get that result.

    Judging a kernel again within a test is new work, unless `repeats_too` is set.
    """
    counts = collections.Counter()
    fewest_repeats(monkeypatch)

    def once(name, work):
        def cached(job):
            # A verdict does not depend on the name of the problem's file, so one serves for every copy.
            ignored = {"time_limit_s": True, "prepared": {"problem": {"filename"}}} if name == "verify" else None
            counts[key := name + job.model_dump_json(exclude=ignored)] += 1
            if (key := (key, counts[key] if name == "verify" and not repeats_too else 1)) not in _DONE:
                _DONE[key] = work(job)
            return _DONE[key]

        return cached

    for name in ("prepare", "inspect", "tune", "assemble", "verify"):
        monkeypatch.setattr(runner, name, once(name, getattr(runner, name)))


def tune_one_schedule(runner, monkeypatch):
    """For a test that needs a kernel from the generator, and not its best."""
    tune = runner.tune
    monkeypatch.setattr(runner, "tune", lambda job: tune(job.model_copy(update={"schedules": job.schedules[:1]})))


def by_sleeps(source, contention=None):
    """Eager takes 6 ms. The reference is no faster, and a model's kernel takes what it sleeps."""
    is_reference = "ctypes" not in source
    kernel_ms = 6 if is_reference else 2 if "sleep(0.002)" in source else 0.01
    return timing(6 / kernel_ms, kernel_ms, contention=contention)


def skip_timing(runner, monkeypatch):
    fewest_repeats(monkeypatch)
    verify = runner.verify
    monkeypatch.setattr(runner, "verify", lambda job: verify(job.model_copy(update={"timing": False})))


def tree(receipt):
    return [
        (a["id"], a["move"], a["parent"], a["finding"] not in ("rejected", "bad reply"))
        for a in receipt["search"]["attempts"]
    ]


def trace(home):
    return [json.loads(line) for file in home.glob("runs/*/trace.jsonl") for line in file.read_text().splitlines()]
