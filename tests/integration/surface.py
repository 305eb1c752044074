"""The documented surface, as subjects and their items. `python -m tests.integration.surface` adds to the snapshot.

In an item, `*` marks a required argument, `@N` a position, and a trailing `=` a flag that takes a value.
Of a format, only the fields and the values that a doc names are promised.
"""

import argparse
import inspect
import re
from unittest import mock

import yaml

import fusewright
from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.builtin import AGENTS
from agent_runtime.contracts import messages
from agent_runtime.contracts.asking import Ask
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.tools.sets import built_in_tools
from fusewright.cli.dispatching import parser
from fusewright.mcp.tools import every_tool
from fusewright.suite.totals import Suite
from orchestrator.api.http.app import application
from orchestrator.api.operations import OPERATIONS
from orchestrator.fleet.spec import Fleet
from tests.support.paths import ROOT, STORED

SNAPSHOT = STORED / "surface.txt"
DOCS = [ROOT / "README.md", ROOT / "AGENTS.md", ROOT / "agents/README.md", *(ROOT / "docs").glob("*.md")]
EXPORTED_FORMATS = "Receipt Verdict Review ModelReceipt ModelPlan Report Recommendation Findings Digest Result Note"
FORMATS = {
    **{name: getattr(fusewright, name) for name in EXPORTED_FORMATS.split()},
    "envelope": Envelope,
    "fleet.yaml": Fleet,
    "suite.json": Suite,
    "chat payload": Ask,
    "optimize payload": messages.Optimize,
    "optimize result": messages.Optimized,
    "describe result": messages.Drafted,
    "cancel result": messages.Cancelled,
    "accepted payload": messages.Accepted,
    "error payload": Failure,
    **{f"{agent.accepts} payload": agent.takes for agent in AGENTS.values()},
    **{f"{agent.accepts} result": agent.gives for agent in AGENTS.values()},
}


def subcommands(command):
    return next((action.choices for action in command._actions if isinstance(action, argparse._SubParsersAction)), {})


def _marked(name, is_required):
    return f"{name}*" if is_required else name


def _parameters(function):
    own = (p for p in inspect.signature(function).parameters.values() if p.name != "self")
    for k, p in enumerate(own):
        is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        yield _marked(f"{p.name}@{k}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.name, is_required)


def _python():
    yield "exports", fusewright.__all__
    for name in fusewright.__all__:
        value = getattr(fusewright, name)
        if inspect.isfunction(value):
            yield f"function {name}", _parameters(value)
        if hasattr(value, "_fields"):
            yield f"tuple {name}", (f"{field}@{k}" for k, field in enumerate(value._fields))
        if hasattr(value, "exit_code"):
            assert issubclass(value, fusewright.FusewrightError)
            yield f"exit code of {name}", [str(value.exit_code)]
    for name in ("Agent", "Registry", "Context"):
        members = {k: v for k, v in inspect.getmembers(getattr(fusewright, name)) if k[0] != "_" or k == "__init__"}
        if name == "Context":  # A handler is given one, and never makes it.
            del members["__init__"]
        yield f"class {name}", members
        yield from (
            (f"method {name}.{key}", _parameters(member)) for key, member in members.items() if callable(member)
        )
    yield "class Client", (name for name in vars(fusewright.Client) if name[0] != "_")


def _commands():
    """The arguments of `api OPERATION` are those of the MCP tool, which test_operations.py checks."""
    for name, command in subcommands(parser()).items():
        items = [operation for operation in subcommands(command) if "_" not in operation]
        for action in command._actions:
            words = [flag if action.nargs == 0 else f"{flag}=" for flag in action.option_strings] or [action.metavar]
            items += [_marked(word, action.required) for word in words if word not in ("-h", "--help")]
        yield f"command {name}", items


def _arguments(schema):
    return [_marked(name, name in schema.get("required", ())) for name in schema["properties"]]


def _stack():
    for path, methods in application(mock.Mock(), "", bool).openapi()["paths"].items():
        for method, route in methods.items():
            yield (
                f"route {method.upper()} {path}",
                [p["name"] for p in route.get("parameters", ()) if p["in"] != "path"],
            )
    yield from ((f"tool {tool.name}", _arguments(tool.schema)) for tool in every_tool())
    for part, settings in yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text()).items():
        nested = [f"{name}.{key}" for name in ("external", "apiServer", "proxy") for key in settings.get(name, ())]
        yield f"chart {part}", [*settings, *nested]


def _agents():
    yield "card", Card.model_fields
    tools = built_in_tools()
    yield "agent tools runner", [name for name, tool in tools.items() if tool.group == "runner"]
    for name, tool in tools.items():
        if tool.group != "runner":  # No doc shows the fields of the runner's jobs.
            yield f"agent tool {tool.group}.{name}", _arguments(tool.parameters)
    yield from ((f"agent {name} accepts", agent.payload_types) for name, agent in AGENTS.items())
    yield from ((f"agent {name} accepts", analyst.agent.payload_types) for name, analyst in ANALYSTS.items())


def _alternatives(schema, definitions):
    """Yields what a field can hold, through references, unions, lists and maps."""
    yield (schema := definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema)
    for inner in (*schema.get("anyOf", ()), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from _alternatives(inner, definitions)


def _fields(path, schema, definitions):
    items = []
    for option in _alternatives(schema, definitions):
        for name, field in option.get("properties", {}).items():
            values = (value for each in _alternatives(field, definitions) for value in each.get("enum", ()))
            items += [name, *(f"{name}={value}".replace(" ", "+") for value in values)]
            if name != "graph":  # Clients pass graphs on without reading them.
                yield from _fields(f"{path}.{name}", field, definitions)
    if items:
        yield path, items


def _formats():
    schemas = {name: kind.model_json_schema() for name, kind in FORMATS.items()}
    answers = ("status", "list_runs", "list_verdicts", "list_events", "list_approvals", "list_dead_letters")
    schemas |= {f"{name} answer": OPERATIONS[name].gives.json_schema() for name in (*answers, "agent_logs")}
    for name, schema in schemas.items():
        yield from _fields(f"format {name}", schema, schema.get("$defs", {}))


def surface():
    return {
        subject: set(items) for part in (_python, _commands, _stack, _agents, _formats) for subject, items in part()
    }


def documented(now, promised):
    """Leaves out of the formats what no doc names in code font, and parts that are listed under another path."""
    code = " ".join(span for doc in DOCS for span in re.findall(r"(?s)```.*?```|`[^`]+`", doc.read_text()))
    words, kept, seen = set(re.findall(r"[\w-]+", code)), {}, []
    for subject in sorted(now, key=lambda subject: (subject not in promised, subject.count("."))):
        if not subject.startswith("format "):
            kept[subject] = now[subject]
        elif now[subject] not in seen and set(subject.split(".")[1:]) <= words:
            seen.append(now[subject])
            if items := {item for item in now[subject] if set(re.split("[=+]", item)) <= words}:
                kept[subject] = items
    return kept


def broken_promises(promised, now):
    """A required argument may become optional, but none may become required."""
    broken = [f"{subject} is gone" for subject in promised if subject not in now]
    for subject in promised.keys() & now.keys():
        was, has = promised[subject], now[subject]
        broken += [f"{subject} lacks {item}" for item in was - has if item.removesuffix("*") not in has]
        broken += [f"{subject} now requires {item}" for item in has - was if item.endswith("*")]
    return sorted(broken)


def snapshot():
    lines = (line.partition(":") for line in SNAPSHOT.read_text().splitlines())
    return {subject: set(items.split()) for subject, _, items in lines}


if __name__ == "__main__":
    merged = snapshot()
    for subject, items in documented(surface(), merged).items():
        merged[subject] = merged.get(subject, set()) | items
    SNAPSHOT.write_text("".join(" ".join([f"{key}:", *sorted(merged[key])]) + "\n" for key in sorted(merged)))
