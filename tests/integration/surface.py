"""The public surface as lines of text. Run this file to add what is new to the snapshot; it removes nothing."""

import argparse
import inspect
import re
from unittest import mock

import yaml

import fusewright
from agent_runtime.analysis.agents.analysts import ANALYSTS
from agent_runtime.analysis.contracts import Inquiry
from agent_runtime.builtin import TEAM
from agent_runtime.contracts import messages
from agent_runtime.contracts.asking import Ask
from agent_runtime.contracts.card import Card
from agent_runtime.contracts.envelope import Envelope, Failure
from agent_runtime.llm.recording import Recorded
from agent_runtime.tools.sets import built_in_tools
from fusewright.cli import parser
from fusewright.mcp.tools import every_tool
from fusewright.suite.totals import Suite
from orchestrator.api.http.app import application
from orchestrator.api.operations import OPERATIONS
from orchestrator.fleet.spec import Fleet
from orchestrator.fleet.status import Status
from orchestrator.storage.recall import Remembered
from orchestrator.storage.record import Run
from orchestrator.storage.run_store import RunSummary
from tests.support.paths import ROOT, STORED

SNAPSHOT = STORED / "surface.txt"


def _exports():
    for name in fusewright.__all__:
        value = getattr(fusewright, name)
        yield f"export {name}"
        if inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            yield f"export {name} requires {[p.name for p in parameters if p.default is p.empty]}"
            for k, p in enumerate(parameters):
                yield f"export {name} takes {p.name} {'by keyword' if p.kind is p.KEYWORD_ONLY else f'at {k}'}"
        if hasattr(value, "_fields"):
            yield f"export {name} unpacks to {value._fields}"
        if hasattr(value, "exit_code"):
            assert issubclass(value, fusewright.FusewrightError)
            yield f"export {name} exits with {value.exit_code}"


def subcommands(command):
    return next((action.choices for action in command._actions if isinstance(action, argparse._SubParsersAction)), {})


def _tools():
    for tool in every_tool():
        yield f"tool {tool.name} requires {tool.schema.get('required', [])}"
        yield from (f"tool {tool.name} takes {name}" for name in tool.schema["properties"])


def _commands():
    commands = subcommands(parser())
    commands = commands | {f"api {name}": own for name, own in subcommands(commands["api"]).items() if "_" not in name}
    for name, command in commands.items():
        yield f"command {name} requires {[a.metavar for a in command._actions if a.required]}"
        for action in command._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"command {name} takes {flag}{' VALUE' if action.option_strings and action.nargs != 0 else ''}"


def _fields(path, schema, definitions):
    if ".graph." in path:  # It holds graphs itself.
        return
    if "$ref" in schema:
        yield from _fields(path, definitions[schema["$ref"].rpartition("/")[2]], definitions)
    for option in schema.get("anyOf", ()):
        yield from _fields(path, option, definitions)
    if "type" in schema:
        yield from (f"{path}: {kind}" for kind in schema.get("enum", [schema["type"]]))
    for name, field in schema.get("properties", {}).items():
        yield from _fields(f"{path}.{name}", field, definitions)
    for key, mark in (("items", "[]"), ("additionalProperties", "{}")):
        if isinstance(schema.get(key), dict):
            yield from _fields(path + mark, schema[key], definitions)


def _routes():
    for path, methods in application(mock.Mock(), "", bool).openapi()["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path}"
            yield from (f"route {method.upper()} {path} takes {p['name']}" for p in route.get("parameters", ()))


def _chart_values():
    values = yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())
    for part, settings in values.items():
        for name, value in settings.items():
            yield f"chart {part}.{name}"
            if name in ("external", "apiServer", "proxy"):
                yield from (f"chart {part}.{name}.{key}" for key in value)


def surface():
    lines = {*_exports(), *_commands(), *_routes(), *_tools(), *_chart_values()}
    for kind in (fusewright.Agent, fusewright.Registry, fusewright.Context):
        for name, member in inspect.getmembers(kind):
            if name[0] != "_" or name == "__init__":
                taken = inspect.signature(member).parameters if callable(member) else ()
                lines |= {
                    f"member {kind.__name__}.{name}",
                    *(f"member {kind.__name__}.{name} takes {p}" for p in taken),
                }
    for name, tool in built_in_tools().items():
        lines |= {f"agent tool {tool.group}.{name} takes {field}" for field in tool.parameters["properties"]}
    lines |= {f"client {name}" for name in vars(fusewright.Client) if name[0] != "_"}
    for name in ("list_verdicts", "list_events", "list_approvals", "agent_logs"):
        schema = OPERATIONS[name].gives.json_schema()
        lines |= set(_fields(f"answer {name}", schema, schema["$defs"]))
    lines |= {f"agent {agent.name} accepts {kind}" for agent in TEAM for kind in agent.payload_types}
    lines |= {f"agent {name} accepts {kind}" for name, one in ANALYSTS.items() for kind in one.agent.payload_types}
    payloads = [
        Inquiry,
        fusewright.Digest,
        fusewright.Findings,
        fusewright.Recommendation,
        fusewright.Report,
        fusewright.ModelPlan,
        fusewright.ModelReceipt,
        messages.Optimize,
        messages.Optimized,
        messages.Drafted,
        messages.Accepted,
        messages.Cancelled,
        messages.DeadLetter,
        Failure,
        Card,
        Ask,
        fusewright.Result,
        fusewright.Note,
    ]
    payloads += [Fleet, Status, RunSummary, *(model for agent in TEAM for model in (agent.takes, agent.gives))]
    for model in (fusewright.Receipt, Remembered, Recorded, fusewright.Verdict, Envelope, Run, Suite, *payloads):
        schema = model.model_json_schema()
        lines |= set(_fields(f"format {model.__name__}", schema, schema.get("$defs", {})))
    # Clients pass graphs on without reading them, and what is nested deeper is listed under its own name.
    return {
        line
        for line in lines
        if not re.search(r"\.(live|graph|request|receipt|verdict|prepared\.problem|problem\.problem)\.", line)
    }


def snapshot():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(snapshot() | surface())) + "\n")
