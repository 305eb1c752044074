"""The analysis agents, in three tiers. Each is also a tool of the tier above, so one process answers for them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, get_type_hints

from agent_runtime.analysis.agents.explaining import Told, explained, route_by_llm
from agent_runtime.analysis.cases import case_of
from agent_runtime.analysis.contracts import (
    Analysis,
    Case,
    Comparison,
    Findings,
    Inquiry,
    Narration,
    Recommendation,
    Report,
    Routing,
)
from agent_runtime.analysis.rules import compute, latency, memory
from agent_runtime.analysis.rules.bottleneck import NAMES, hot_kernels, main_bottleneck
from agent_runtime.analysis.rules.causes import compare_conditions, compare_counters
from agent_runtime.analysis.rules.diff import compare_kernels
from agent_runtime.analysis.rules.hardware import hardware_of
from agent_runtime.analysis.rules.narration import narrate_verdicts, with_comparison
from agent_runtime.analysis.rules.occupancy import occupancy
from agent_runtime.analysis.rules.ranking import rank_changes
from agent_runtime.analysis.rules.routing import Question, route_by_files, route_by_rules, what_to_collect
from agent_runtime.analysis.rules.throttling import throttling
from agent_runtime.analysis.rules.wording import Said, gathered
from agent_runtime.core.agent import Agent
from agent_runtime.core.context import Context, Progress
from agent_runtime.core.dispatch import dispatch
from agent_runtime.core.tool import Gives, Takes, Tool
from agent_runtime.errors import InputError
from agent_runtime.units import counted

ANALYZE = "analyze"


def _tool(function: Callable[[Takes], Gives]) -> Tool[Takes, Gives]:
    takes, gives = get_type_hints(function).values()
    return Tool(function.__name__, "read", takes, gives, function.__doc__ or "", lambda _, given: function(given))


def _finder(function: Callable[[Case], Said]) -> Tool[Case, Findings]:
    return Tool(function.__name__, "read", Case, Findings, function.__doc__ or "", lambda _, c: gathered(function(c)))


@dataclass(frozen=True)
class Analyst(Generic[Told]):
    name: str
    gives: type[Told]
    work: Callable[[Context, Case], Told]
    tools: tuple[Tool[Any, Any], ...]

    @cached_property
    def agent(self) -> Agent[Inquiry, Told]:
        """Returns the agent that answers when this analyst is asked directly."""
        return Agent(self.name, ANALYZE, Inquiry, self.gives, self._answer)

    @property
    def introduction(self) -> str:
        return (
            f"I am {self.name}. {self.agent.card.description} I do not converse. I accept `{ANALYZE}`, which takes "
            "`files`, each with its `text` or `base64`, and optionally a `baseline` and a `question`."
        )

    @cached_property
    def tool(self) -> Tool[Case, Told]:
        """Returns this analyst as another's tool. It works under its own card, and joins the caller's trace."""

        def consulted(call: Context, case: Case) -> Told:
            return self.work(replace(call, card=self.agent.card, progress=Progress()), case)

        return Tool(f"ask_{self.name}", "read", Case, self.gives, function=consulted)

    def _answer(self, context: Context, inquiry: Inquiry) -> Told:
        if not inquiry.files and self.gives is not Report:
            raise InputError(f"{self.name} needs `files`: the text of a trace, counters, a log, source or a receipt")
        case = case_of(inquiry, context.heartbeat)
        told = self.work(context, case)
        earlier = (f"Baseline: {note}" for note in (case.baseline.notes if case.baseline else ()))
        told = told.model_copy(update={"notes": tuple(dict.fromkeys((*case.run.notes, *earlier, *told.notes)))})
        return explained(context, told, inquiry.question) if inquiry.explain else told


def _joined(parts: list[Findings]) -> dict[str, Any]:
    return {
        "findings": tuple(finding for part in parts for finding in part.findings),
        "missing": tuple(dict.fromkeys(lack for part in parts for lack in part.missing)),
    }


def _specialist(name: str, *functions: Callable[[Case], Said]) -> Analyst[Findings]:
    tools = tuple(map(_finder, functions))

    def work(context: Context, case: Case) -> Findings:
        found = Findings(**_joined([dispatch(context, tool, case) for tool in tools]))
        unjudged = ", ".join(dict.fromkeys(lack.topic for lack in found.missing))
        summary = counted(len(found.findings), "finding") + (
            f"; the input lacks data on {unjudged}" if unjudged else ""
        )
        return found.model_copy(update={"summary": f"{summary}."})

    return Analyst(name, Findings, work, tools)


COMPUTE = _specialist(
    "compute", compute.roofline, occupancy, compute.matrix_units, compute.fusion, compute.loop_pragmas
)
MEMORY = _specialist("memory", memory.level_bandwidth, memory.misses, memory.bank_conflicts, memory.paging)
LATENCY = _specialist(
    "latency", latency.launch_overhead, latency.gaps, latency.critical_path, latency.collectives, throttling
)
SPECIALISTS = (COMPUTE, MEMORY, LATENCY)
"""The specialists that look at a single run."""
_KERNELS, _CAUSES = _tool(compare_kernels), (_finder(compare_counters), _finder(compare_conditions))
_HOT, _BOTTLENECK = _tool(hot_kernels), _tool(main_bottleneck)
_RANK, _NARRATE = _tool(rank_changes), _tool(narrate_verdicts)
_ROUTE, _COLLECT = _tool(route_by_rules), _tool(what_to_collect)


def _compare(context: Context, case: Case) -> Comparison:
    comparison = dispatch(context, _KERNELS, case)
    return comparison.model_copy(update=_joined([comparison, *(dispatch(context, tool, case) for tool in _CAUSES)]))


DIFF = Analyst("diff", Comparison, _compare, (_KERNELS, *_CAUSES))


def _analyse(context: Context, case: Case) -> Analysis:
    main = dispatch(context, _BOTTLENECK, case)
    name = NAMES[main.bottleneck]
    return Analysis(
        **dict(main),
        **_joined([dispatch(context, specialist.tool, case) for specialist in SPECIALISTS]),
        summary=f"{name[0].upper()}{name[1:]}: {main.evidence}.",
        device=hardware_of(case).name,
        time_us=case.run.whole_us,
        hot=dispatch(context, _HOT, case).kernels,
    )


ANALYSIS = Analyst("analysis", Analysis, _analyse, (_HOT, _BOTTLENECK, *(one.tool for one in SPECIALISTS)))


def _recommend(context: Context, case: Case) -> Recommendation:
    analysis = dispatch(context, ANALYSIS.tool, case)
    changes, summary = dispatch(context, _RANK, analysis).changes, "Nothing in the input points to a change worth 1%."
    if changes:
        best = changes[0]
        summary = best.title + (f", for a predicted {best.speedup:.2f}x at most." if best.speedup else ".")
    return Recommendation(summary=summary, changes=changes, analysis=analysis)


RECOMMENDATION = Analyst("recommendation", Recommendation, _recommend, (ANALYSIS.tool, _RANK))


def _narrate(context: Context, case: Case) -> Narration:
    if not case.baseline:
        return dispatch(context, _NARRATE, case)
    told = dispatch(context, _NARRATE, case) if case.run.judged else None
    return with_comparison(told, dispatch(context, DIFF.tool, case))


CORRECTNESS = Analyst("correctness", Narration, _narrate, (_NARRATE, DIFF.tool))


def _routed(context: Context, case: Case) -> Routing:
    inquiry = context.message.read(Inquiry)
    routing = dispatch(context, _ROUTE, Question(**dict(case), question=inquiry.question, route=inquiry.route))
    if routing.route:
        return routing
    chosen = route_by_llm(context, inquiry.question) if inquiry.explain else None
    return Routing(route=chosen, routed_by="a model, as no rule fits") if chosen else route_by_files(case)


def _report(context: Context, case: Case) -> Report:
    """Verdicts and a baseline are reported on every route, since whoever gave them wants them read."""
    routing, run = _routed(context, case), case.run
    if not run.origins and routing.route != "profile":
        raise InputError(f"there are no files to {routing.route} from; the route `profile` says how to record some")
    parts: dict[str, Any] = {"files": run.origins, "baseline": case.baseline.origins if case.baseline else ()}
    narration = dispatch(context, CORRECTNESS.tool, case) if case.baseline or run.judged else None
    analysis, summary = None, ""
    if routing.route == "recommend":
        advice = dispatch(context, RECOMMENDATION.tool, case)
        analysis, summary, parts["changes"] = advice.analysis, advice.summary, advice.changes
    elif routing.route == "profile":
        parts["collect"] = collect = dispatch(context, _COLLECT, case).collect
        wanted = "; ".join(lack.what for lack in collect)
        summary = f"Record {wanted}." if collect else "The input holds all that analysis can use."
    if run.origins and not analysis and not (routing.route == "diagnose" and narration):
        analysis = dispatch(context, ANALYSIS.tool, case)
    if routing.route == "diagnose" and not narration:
        parts["notes"] = ("There is neither a verdict nor a baseline to diagnose, so this analyses the run itself.",)
    leading = narration if narration and (case.baseline or not analysis) else analysis
    return Report(
        **dict(routing),
        **parts,
        summary=f"{leading.summary if leading else ''} {summary}".strip(),
        bottleneck=analysis.bottleneck if analysis else None,
        analysis=analysis,
        narration=narration,
    )


ROOT = Analyst("analyst", Report, _report, (_ROUTE, _COLLECT, ANALYSIS.tool, RECOMMENDATION.tool, CORRECTNESS.tool))
ANALYSTS: dict[str, Analyst[Any]] = {
    one.name: one for one in (ROOT, ANALYSIS, RECOMMENDATION, CORRECTNESS, *SPECIALISTS, DIFF)
}
