"""The root analyst's rules, which decide what kind of question was asked and what to record next."""

import re
from typing import get_args

from agent_runtime.analysis.contracts import Case, Collecting, Route, Routing
from agent_runtime.analysis.knowledge import sheet
from agent_runtime.analysis.rules.wording import lack

ROUTES: tuple[Route, ...] = get_args(Route)


class Question(Case):
    question: str = ""
    route: Route | None = None


def route_by_rules(asked: Question) -> Routing:
    """Routes by the request, else the question's words, else the files. Words that fit no rule give no route."""
    if asked.route:
        return Routing(route=asked.route, routed_by="the request")
    if not asked.run.origins:
        return Routing(route="profile", routed_by="there being no files")
    if not asked.question.strip():
        return route_by_files(asked)
    for route in sheet("routes"):
        if found := re.search(sheet("routes")[route], asked.question, re.IGNORECASE):
            return Routing.model_validate({"route": route, "routed_by": f"{found[0].strip()[:40]!r} in the question"})
    return Routing(route=None, routed_by="no rule")


def route_by_files(case: Case) -> Routing:
    if case.baseline:
        return Routing(route="diagnose", routed_by="there being a baseline")
    if any(not judged.accepted for judged in case.run.judged):
        return Routing(route="diagnose", routed_by="a verdict that is no pass")
    return Routing(route="recommend", routed_by="default")


def what_to_collect(case: Case) -> Collecting:
    """Returns the commands that record what the input does not hold yet."""
    run = case.run
    is_counted = any(name.endswith("_pct") for kernel in run.kernels for name in kernel.counters)
    wanted = (
        (not run.timeline, "hot kernels, gaps and launches", "a timeline", "timeline"),
        (run.timeline and not any(k.bytes for k in run.kernels), "roofline", "operand shapes", "shapes"),
        (not is_counted, "occupancy, caches and matrix units", "hardware counters", "counters"),
        (not run.monitored and run.device.vendor != "cpu", "throttling", "clocks, power and temperature", "monitor"),
    )
    return Collecting(collect=tuple(lack(case, *about) for is_absent, *about in wanted if is_absent))
