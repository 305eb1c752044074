"""Renders prompts. Files are loaded verbatim, and text from users and LLMs is never read as a template."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2
import yaml

from agent_runtime.contracts.card import Card
from agent_runtime.contracts.graph import Graph, Node, Value
from agent_runtime.contracts.problem import Machine
from agent_runtime.core.cards import prompts_folder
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


def fact_sheet(machine: Machine) -> list[str]:
    """Returns the facts about the target's family, and then those about the target itself."""
    sheets = yaml.safe_load((prompts_folder() / "knowledge" / "targets.yaml").read_text(encoding="utf-8"))
    aim = machine.aim
    return [*sheets.get("rocm" if aim.target.startswith("gfx") else aim.device, ()), *sheets.get(aim.target, ())]


def listing(graph: Graph) -> str:
    names = {given.value.name: re.sub(r"\._modules\['([^\W\d]\w*)'\]", r".\1", given.access) for given in graph.inputs}
    lines = [
        f"{names[given.value.name]}: {_typed(given.value)}"
        + (f" with strides {given.strides}" if given.strides else "")
        for given in graph.inputs
    ]
    lines += [_call(node, names) for node in graph.nodes]
    lines += [f"{names.get(old, old)} is updated in place to {new}" for old, new in graph.updates.items()]
    if graph.nodes:
        lines.append(f"return {graph.returns.format(*graph.outputs)}")
    return "\n".join(lines)


def _typed(value: Value) -> str:
    return f"{value.dtype}[{', '.join(map(str, value.shape))}]"


def _call(node: Node, names: dict[str, str]) -> str:
    def shown(argument: Any) -> str:
        if isinstance(argument, list):
            return f"[{', '.join(map(shown, argument))}]"
        inner = next(iter(argument.values())) if isinstance(argument, dict) else repr(argument)
        return str(names.get(inner, inner))

    results = ", ".join(f"{result.name}: {_typed(result)}" for result in node.results if result)
    arguments = ", ".join(shown(argument) for argument in node.args.values() if argument is not None)
    return f"{results} = {node.op.split('.')[1]}({arguments})"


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
    return environment
