"""Resolves a card's names to tools, skills and servers, or refuses the card, naming the file and the field."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from agent_runtime.contracts.card import ANYONE, Card, Effect
from agent_runtime.core.cards import nearest, read_text
from agent_runtime.core.context import Context
from agent_runtime.core.skills import READ_SKILL, Skill, SkillText, load_skills, named_skill, read_skill
from agent_runtime.core.tool import Tool
from agent_runtime.custom.callback import LlmCallback
from agent_runtime.errors import InputError
from agent_runtime.tools.addresses import host_and_port
from agent_runtime.tools.mcp_source import McpSource, tool_name
from agent_runtime.tools.sets import built_in_tools

DEFAULT_LIMITS = {"tokens": 500_000, "seconds": 1800}


@dataclass(frozen=True)
class Toolkit:
    card: Card
    """The card, with everything filled in that it left to be inferred."""
    folder: Path
    local_tools: dict[str, Tool[Any, Any]]
    servers: tuple[McpSource, ...]
    guidance: tuple[str, ...]
    """The skills that are always in the prompt."""
    catalogue: dict[str, Skill]
    llm: LlmCallback | None

    def tools(self, context: Context) -> dict[str, Tool[Any, Any]]:
        found = {tool.name: tool for server in self.servers for tool in server.tools(context)} | self.local_tools
        _check_approve(self.card, found, ())
        return found

    def tool(self, context: Context, name: str) -> Tool[Any, Any]:
        """Returns the tool of that name, and starts no MCP server unless the tool could be a server's."""
        may_be_remote = name not in self.local_tools and name.startswith(_prefixes(self.card))
        known = built_in_tools() | (self.tools(context) if may_be_remote else self.local_tools)
        if name not in known:
            raise InputError(f"{self.card.name} has no tool `{name[:100]}`{nearest(name, known)}")
        return known[name]

    def chosen(self, context: Context, name: str) -> list[Tool[Any, Any]]:
        """Returns the tool of that name, or what the agent has of that set or server."""
        known = self.tools(context) if name in self.card.mcp else self.local_tools
        members = [tool for tool in known.values() if tool.group == name and name not in known]
        return members or [self.tool(context, name)]

    def close(self) -> None:
        for server in self.servers:
            server.close()


def toolkit_in(context: Context) -> Toolkit:
    assert isinstance(context.toolkit, Toolkit), "only a custom agent's context has a toolkit"
    return context.toolkit


def toolkit_of(card: Card, folder: Path, own: Mapping[str, Tool[Any, Any]], llm: LlmCallback | None) -> Toolkit:
    def refuse(field: str, cause: str) -> InputError:
        return InputError(f"{card.file}: {field}: {cause}")

    known = built_in_tools() | dict(own)
    groups = {tool.group for tool in built_in_tools().values()}
    if clash := sorted(card.mcp.keys() & {*groups, *known}):
        raise refuse("mcp", f"`{clash[0]}` already names a tool or a set of them")
    if unknown := [name for name in card.tools if name not in {*known, *groups, *card.mcp, READ_SKILL.name}]:
        hint = nearest(unknown[0], [*known, *groups]) or f"; the sets are {', '.join(sorted(groups))}"
        raise refuse("tools", f"there is no tool `{unknown[0]}`{hint}")
    # A function called `git` stands for itself, and does not grant the set of that name.
    granted = [name for name in card.tools if name not in own] + (["team"] if card.delegates else [])
    tools = {name: tool for name, tool in known.items() if name in own or tool.is_among(granted)}
    needs = {name: tool.effect for name, tool in tools.items() if name in (*card.tools, *own)}
    needs |= dict.fromkeys(card.mcp, "external")
    needs |= {"send_agent_message": "write"} if card.delegates else {}
    effects = {"read", *needs.values(), *(tool.effect for tool in tools.values())}
    scopes = card.scopes if "scopes" in card.model_fields_set else tuple(e for e in get_args(Effect) if e in effects)
    if barred := [name for name, effect in needs.items() if effect not in scopes]:
        raise refuse("scopes", f"`{barred[0]}` needs the `{needs[barred[0]]}` scope")
    tools = {name: tool for name, tool in tools.items() if tool.effect in scopes}
    _check_approve(card, tools, _prefixes(card))
    _check_settings(card, {tool.group for tool in tools.values()}, refuse)
    guidance, catalogue = _skills(card, folder, refuse)
    if catalogue:
        tools[READ_SKILL.name] = replace(
            READ_SKILL, function=lambda _, wanted: SkillText(text=named_skill(catalogue, wanted.name).text)
        )
    limits = card.limits.model_copy(update={k: v for k, v in DEFAULT_LIMITS.items() if getattr(card.limits, k) is None})
    filled = {"tools": (*tools, *card.mcp), "scopes": scopes, "limits": limits}
    card = card.model_copy(update=filled | {"delegates": card.delegates or (ANYONE,)})
    servers = tuple(McpSource(card, name, folder) for name in card.mcp)
    return Toolkit(card, folder, tools, servers, guidance, catalogue, llm)


def _prefixes(card: Card) -> tuple[str, ...]:
    return tuple(tool_name(server, "") for server in card.mcp)


def _check_approve(card: Card, tools: Mapping[str, Tool[Any, Any]], later: tuple[str, ...]) -> None:
    """Refuses a misspelt name, which would let a tool run unasked. A server's tools are checked once it lists them."""
    known = {*tools, *(tool.group for tool in tools.values()), *card.mcp}
    for field, names in (("approve", card.approve), ("waive", card.waive)):
        if stray := [name for name in names if name not in known and not name.startswith(later)]:
            raise InputError(f"{card.file}: {field}: `{stray[0]}` is not one of its tools{nearest(stray[0], known)}")
    if both := sorted({*card.approve} & {*card.waive}):
        raise InputError(f"{card.file}: waive: `{both[0]}` is also under `approve`")


def _check_settings(card: Card, groups: set[str], refuse: Callable[[str, str], InputError]) -> None:
    if "search" in groups and not card.search:
        raise refuse("search", "`web_search` needs an `engine`, searxng or brave")
    if "http" in groups and not (card.http.allow or card.http.private):
        raise refuse("http.allow", "the HTTP tools need the hosts that they may reach")
    for entry in (*card.http.allow, *card.http.private, *card.http.tokens):
        try:
            host_and_port(entry)
        except ValueError:
            raise refuse("http", f"{entry!r} is not a host") from None


def _skills(
    card: Card, folder: Path, refuse: Callable[[str, str], InputError]
) -> tuple[tuple[str, ...], dict[str, Skill]]:
    """Returns the texts that are always in the prompt, and the catalogue of skills that are not `fundamental`."""
    texts, skills = [], []
    for entry in card.skills:
        path, exists = folder / Path(entry).expanduser() if "\n" not in entry else folder, False
        with contextlib.suppress(OSError, ValueError):  # Prose can be too long for a file's name.
            exists = "\n" not in entry and path.exists()
        files = (
            sorted(p for p in path.rglob("*") if p.name.lower() == "skill.md") if exists and path.is_dir() else [path]
        )
        if exists and files:
            for file in files:
                text = read_text(file, "skill").strip()
                if text.startswith("---"):
                    skills.append(read_skill(file))
                else:
                    texts.append(text)
        elif len(entry.split()) > 1 and not entry.endswith((".md", ".txt", ".rst")):
            texts.append(entry.strip())
        elif built_in := load_skills().get(entry):
            skills.append(built_in)
        else:
            raise refuse("skills", f"there is no skill at {path}{nearest(entry, load_skills())}")
    texts += [skill.text for skill in skills if skill.is_fundamental]
    return tuple(texts), {skill.name: skill for skill in skills if not skill.is_fundamental}
