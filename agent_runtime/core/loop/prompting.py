"""Renders prompts. Files are loaded verbatim, and text from users and LLMs is never read as a template."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
import yaml

from agent_runtime.contracts.card import Card
from agent_runtime.contracts.graph import Graph
from agent_runtime.contracts.problem import Machine
from agent_runtime.core.cards import prompts_folder
from agent_runtime.core.loop.figures import caches, shares, times
from agent_runtime.core.loop.listing import abridged, listing
from agent_runtime.errors import InputError
from agent_runtime.units import show_bytes, show_time


def system_prompt(card: Card, preamble: str = "always") -> str:
    return f"{(prompts_folder() / f'{preamble}.md').read_text(encoding='utf-8').strip()}\n\n{card.role}"


def render(task: str, **facts: Any) -> str:
    """Values are substituted once and never read as templates. A name that is not given is an error."""
    return _environment().get_template(f"{task}.j2").render(**facts).strip()


def render_own(name: str, read: Callable[[str], str], values: Mapping[str, Any]) -> str:
    """Renders a user's template with our filters. `read` returns its text, and that of any that it includes."""
    environment = _environment().overlay(loader=jinja2.FunctionLoader(read), cache_size=0)
    try:
        return environment.get_template(name).render(values).strip()
    except jinja2.TemplateError as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise InputError(f"{name}{line}: {error.message}") from None


def fenced(text: str, language: str = "text", most: int | None = None) -> str:
    """Wraps the text in a Markdown fence that nothing in it can close."""
    if most and len(text) > most:
        text = f"{text[:most]}\n[cut: {len(text):,} characters in all]"
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.strip(chr(10))}\n{fence}"


def fact_sheet(machine: Machine, graph: Graph | None = None) -> list[str]:
    """Returns the facts about the target's family, and then those about the target itself.

    A fact that is only for some operators is left out if the graph is known and has none of them.
    """
    sheets = yaml.safe_load((prompts_folder() / "knowledge" / "targets.yaml").read_text(encoding="utf-8"))
    aim = machine.aim
    facts = [*sheets.get("rocm" if aim.target.startswith("gfx") else aim.device, ()), *sheets.get(aim.target, ())]
    graphs = [each for each in (graph, graph and graph.backward) if each]
    operators = [node.op.split(".")[1] for each in graphs for node in each.nodes]

    def applies(kind: str) -> bool:
        return not operators or any(re.search(sheets["operators"][kind], name) for name in operators)

    entries = [{"fact": fact} if isinstance(fact, str) else fact for fact in facts]
    return [entry["fact"] for entry in entries if "for" not in entry or applies(entry["for"])]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(prompts_folder() / "tasks"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(fenced=fenced, listing=listing, fact_sheet=fact_sheet, bytes=show_bytes, time=show_time)
    environment.filters.update(times=times, shares=shares, caches=caches, abridged=abridged)
    return environment
