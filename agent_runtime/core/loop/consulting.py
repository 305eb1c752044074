"""Puts one task of a built-in agent to an LLM: builds the prompt, offers skills, and has a bad reply corrected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from agent_runtime.contracts.conversation import Budget, Message, Request
from agent_runtime.contracts.problem import Prepared
from agent_runtime.core.context import Context
from agent_runtime.core.loop.exchange import Exchange, check_answered
from agent_runtime.core.loop.readiness import why_no_llm
from agent_runtime.core.replies import BadReplyError
from agent_runtime.core.skills import READ_SKILL, Skill, SkillName, SkillText, load_skills, named_skill
from agent_runtime.core.tool import Tool
from agent_runtime.errors import ContextOverflowError, NoToolsError, ProviderError
from agent_runtime.llm.meter import Meter

Read = TypeVar("Read")
MOST_TURNS, CORRECTIONS = 4, 1
SHORT_OUTPUT_TOKENS = 2048


@dataclass
class Consultation:
    context: Context
    budget: Budget
    skills: dict[str, Skill] = field(default_factory=dict)
    loaded: list[str] = field(default_factory=list)
    """The skills that are in the prompt, or that the LLM has read."""
    preamble: str = "always"
    """The file that comes before the agent's role."""
    tools: Sequence[Tool[Any, Any]] = ()
    most_turns: int = MOST_TURNS
    can_start_again: Callable[[], bool] = lambda: True
    """Says whether a shorter prompt may replace the conversation, which it may not once that holds work."""

    def __post_init__(self) -> None:
        if not (llms := self.context.llms):
            raise ProviderError(f"the {self.context.card.name} cannot go on, since {why_no_llm()}")
        self.meter = Meter(self.budget, self.context.dependencies.queued_s)
        self._settings, self._exchange = llms, Exchange(self.context, llms, self.meter)

    def offering(self, stage: str, prepared: Prepared, chosen: Sequence[str] = ()) -> "Consultation":
        known = load_skills(self._settings.skills).values()
        self.skills = {
            skill.name: skill
            for skill in known
            if skill.suits(prepared.dsl, prepared.machine, stage, prepared.problem.framework, prepared.problem.backward)
        }
        self.loaded = [name for name, skill in self.skills.items() if skill.is_fundamental or name in chosen]
        return self

    def ask(self, task: str, read: Callable[[str], Read], output_tokens: int, **facts: Any) -> Read:
        """`read` makes the result of a reply's text, or raises `BadReplyError` to have it corrected.

        Raises `BadReplyError`, `BudgetError` or `ProviderError`.
        """
        is_short, has_tools = False, READ_SKILL.name in self.context.card.tools
        while True:
            try:
                tokens = min(output_tokens, SHORT_OUTPUT_TOKENS) if is_short else output_tokens
                return self._converse(task, read, tokens, has_tools and not is_short, {**facts, "short": is_short})
            except ContextOverflowError as error:
                if not self.can_start_again():
                    raise
                if is_short:
                    raise ContextOverflowError(
                        f"{error}; the shortest form of the prompt does not fit either"
                    ) from None
                is_short = True
            except NoToolsError:
                if not has_tools:
                    raise
                has_tools = False

    def _converse(
        self, task: str, read: Callable[[str], Read], tokens: int, has_tools: bool, facts: dict[str, Any]
    ) -> Read:
        # Late, since only the [models] extra has Jinja.
        from agent_runtime.core.loop.prompting import render, system_prompt

        card = self.context.card
        shown = [self.skills[name] for name in self.loaded if self.skills[name].is_fundamental or not facts["short"]]
        catalogue = [skill for skill in self.skills.values() if has_tools and skill.name not in self.loaded]
        system = (
            f"{system_prompt(card, self.preamble)}\n\n{render('skills', loaded=shown, catalogue=catalogue)}".strip()
        )
        tools = [*([READ_SKILL] if catalogue else []), *(self.tools if has_tools else ())]
        messages = (Message(role="user", text=render(task, **facts, has_workbench=has_tools and bool(self.tools))),)
        level = next((level for agent, level in self._settings.levels.items() if agent == card.name), card.model)
        step = self.budget.step
        request = Request(step=step, level=level, system=system, messages=messages, max_output_tokens=tokens)
        afresh = replace(self.context.progress, calls=0)
        toolbox = {**self.context.toolbox, READ_SKILL.name: self._read_skill}
        context = replace(self.context, toolbox=toolbox, progress=afresh)
        for correction in range(1, CORRECTIONS + 2):
            # A long conversation is journaled, so that a worker that takes it over does not pay for it again.
            key = request.step if has_tools and self.tools else None
            done = replace(self._exchange, context=context, journal_key=key).converse(request, tools, self.most_turns)
            check_answered(done.last)
            try:
                if done.ending != "done":
                    raise BadReplyError(_UNFINISHED[done.ending])
                return read(done.last.text)
            except BadReplyError as error:
                fault = error
            # A reply that ran out of room is not worth paying to read again, and an empty turn is refused.
            is_worth_keeping = done.ending == "turn limit" or (done.ending == "done" and done.last.text.strip())
            history = done.messages if is_worth_keeping else done.messages[:-1]
            told = Message(role="user", text=render("correct", fault=str(fault)))
            request = request.model_copy(update={"step": f"{step}.again{correction}", "messages": (*history, told)})
        raise fault

    def _read_skill(self, wanted: SkillName) -> SkillText:
        skill = named_skill(self.skills, wanted.name)
        if skill.name not in self.loaded:
            self.loaded.append(skill.name)
        return SkillText(text=skill.text)


_UNFINISHED = {
    "length": "the reply ran past the limit on its length",
    "turn limit": "the reply was still calling tools after the last turn",
}
